//! Reads the key-value pairs of a mounted ConfigMap, or of one file of `key=value` lines.
//!
//! The waiter's `--config` and the operator's ConfigMap both have this format. Each entry keeps its
//! file and line for error messages. [`read_text`] also reads resolv.conf and the hosts file.

use std::fs::{self, File};
use std::io::{self, Read};
use std::path::Path;

use super::scalar::{format_value_error, suggest_name};

/// Kubernetes' size limit for a ConfigMap.
pub const MAX_CONFIG_BYTES: u64 = 1 << 20;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ConfigEntry {
    pub key: String,
    /// For a ConfigMap, the file's untrimmed content.
    pub value: String,
    /// The file's path, and for a `key=value` file the line number.
    pub location: String,
}

impl ConfigEntry {
    /// Returns the file, line and key, as an error about the value names them.
    pub fn format_origin(&self) -> String {
        format!("config {}: {}", self.location, self.key)
    }
}

/// Reads every entry. A key that is not in `known_keys`, or that is repeated, is an error.
pub fn read_config(path: &Path, known_keys: &[&str]) -> Result<Vec<ConfigEntry>, String> {
    if path.is_dir() {
        return read_directory(path, known_keys)
            .map_err(|error| format!("config {}: {error}", path.display()));
    }
    let text = read_text(path, MAX_CONFIG_BYTES)
        .map_err(|error| format!("config {}: {error}", path.display()))?;
    parse_lines(&text, &path.display().to_string(), known_keys)
}

fn validate_key(key: &str, known_keys: &[&str]) -> Result<(), String> {
    if known_keys.contains(&key) {
        return Ok(());
    }
    let suggestion = suggest_name(key, known_keys);
    Err(format_value_error("unknown key", key, &suggestion))
}

fn read_directory(directory: &Path, known_keys: &[&str]) -> io::Result<Vec<ConfigEntry>> {
    let mut entries = Vec::new();
    let mut total_bytes = 0;
    for file in fs::read_dir(directory)? {
        let file = file?;
        let key = file.file_name().to_string_lossy().into_owned();
        // The kubelet keeps its own state in `..data` and the like.
        if key.starts_with('.') {
            continue;
        }
        validate_key(&key, known_keys).map_err(io::Error::other)?;
        let text = read_text(&file.path(), MAX_CONFIG_BYTES)
            .map_err(|error| io::Error::other(format!("{key}: {error}")))?;
        total_bytes += text.len() as u64;
        if total_bytes > MAX_CONFIG_BYTES {
            return Err(build_size_error(MAX_CONFIG_BYTES));
        }
        entries.push(ConfigEntry {
            key,
            value: text,
            location: file.path().display().to_string(),
        });
    }
    Ok(entries)
}

/// Parses `key=value` lines and `#` comments. Errors name `file` and the line.
pub fn parse_lines(
    text: &str,
    file: &str,
    known_keys: &[&str],
) -> Result<Vec<ConfigEntry>, String> {
    let mut entries: Vec<ConfigEntry> = Vec::new();
    for (index, line) in text.lines().map(str::trim).enumerate() {
        if line.is_empty() || line.starts_with('#') {
            continue;
        }
        let location = format!("{file} line {}", index + 1);
        let Some((key, value)) = line.split_once('=') else {
            return Err(format_value_error(
                &format!("config {location}"),
                line,
                "expected key=value",
            ));
        };
        let key = key.trim();
        validate_key(key, known_keys).map_err(|problem| format!("config {location}: {problem}"))?;
        if let Some(first) = entries.iter().find(|entry| entry.key == key) {
            return Err(format!(
                "config {location}: {key} is already set in {}; give it once",
                first.location
            ));
        }
        entries.push(ConfigEntry {
            key: key.to_owned(),
            value: strip_comment_and_quotes(value).to_owned(),
            location,
        });
    }
    Ok(entries)
}

/// Drops a trailing comment and the quotes around a value.
fn strip_comment_and_quotes(value: &str) -> &str {
    for quote in ['"', '\''] {
        if let Some((inner, rest)) = value
            .trim()
            .strip_prefix(quote)
            .and_then(|rest| rest.split_once(quote))
            && (rest.is_empty() || rest.trim_start().starts_with('#'))
        {
            return inner;
        }
    }
    let comment = value
        .match_indices('#')
        .find(|(index, _)| value[..*index].ends_with(char::is_whitespace));
    comment.map_or(value, |(index, _)| &value[..index]).trim()
}

/// Reads and decodes a file of at most `limit` bytes.
pub fn read_text(path: &Path, limit: u64) -> io::Result<String> {
    let mut bytes = Vec::new();
    File::open(path)?.take(limit + 1).read_to_end(&mut bytes)?;
    if bytes.len() as u64 > limit {
        return Err(build_size_error(limit));
    }
    Ok(decode_text(&bytes))
}

fn build_size_error(limit: u64) -> io::Error {
    io::Error::other(format!("larger than the limit of {} MiB", limit >> 20))
}

/// Decodes UTF-8, or the encoding that a byte-order mark selects. Converts line endings to `\n`.
pub fn decode_text(bytes: &[u8]) -> String {
    let (text, _, _) = encoding_rs::UTF_8.decode(bytes);
    text.replace("\r\n", "\n").replace('\r', "\n")
}

#[cfg(test)]
mod tests {
    use super::*;
    use proptest::prelude::*;

    #[test]
    fn repeated_key_names_both_lines() {
        let error = parse_lines("a=1\n\na=2", "f", &["a"]).unwrap_err();
        assert!(
            error.contains("f line 3") && error.contains("f line 1"),
            "{error}"
        );
    }

    #[test]
    fn hash_in_quotes_starts_no_comment() {
        assert_eq!(strip_comment_and_quotes(" '/a #b' # note"), "/a #b");
    }

    proptest! {
        #[test]
        fn encoding_and_line_endings_do_not_change_entries(
            value in "[a-z0-9é/=]([a-z:, ]{0,10}[a-z])?", space in "[ \t]{0,2}", quote in "['\"]?",
            end in "( # note)?(\n|\r\n|\r){1,3}", encoding in 0..4,
        ) {
            let text = format!("# head{end}{space}a{space}={space}{quote}{value}{quote}{space}{end}b=2");
            let with_bom = format!("\u{feff}{text}");
            let bytes = match encoding {
                0 => text.into_bytes(),
                1 => with_bom.into_bytes(),
                2 => with_bom.encode_utf16().flat_map(u16::to_le_bytes).collect(),
                _ => with_bom.encode_utf16().flat_map(u16::to_be_bytes).collect(),
            };
            let entries = parse_lines(&decode_text(&bytes), "f", &["a", "b"]).unwrap();
            let pairs = entries.iter().map(|entry| (entry.key.as_str(), entry.value.as_str()));
            prop_assert_eq!(Vec::from_iter(pairs), [("a", value.as_str()), ("b", "2")]);
        }

        #[test]
        fn any_bytes_give_entries_or_an_error_with_a_line(bytes: Vec<u8>) {
            if let Err(error) = parse_lines(&decode_text(&bytes), "f", &["a"]) {
                prop_assert!(error.starts_with("config f line "));
            }
        }
    }
}
