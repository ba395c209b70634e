//! Splits a shell script into statements and tokens, without parsing it.
//!
//! Quotes separate tokens as white space does, so the flags in `OPTS="--nnodes 2"` are visible.
//! Quoting is tracked only so that the accelerate rewrite never edits a string or a here-document.

pub struct Token<'a> {
    pub text: &'a str,
    /// The byte offset after the token. `None` inside quotes or a here-document.
    pub end: Option<usize>,
}

/// Returns the tokens of each simple command in `script`, without comments.
pub fn split_statements(script: &str) -> Vec<Vec<Token<'_>>> {
    let (mut statements, mut tokens) = (Vec::new(), Vec::<Token<'_>>::new());
    let (mut quote, mut next_delimiter, mut delimiter) = (None, None, None);
    let mut offset = 0;
    while let Some(character) = script[offset..].chars().next() {
        let rest = &script[offset..];
        let is_code = quote.is_none() && delimiter.is_none();
        let mut length = character.len_utf8();
        match character {
            '#' if is_code => length = rest.find('\n').unwrap_or(rest.len()),
            '\\' if rest[1..].starts_with("\r\n") => length = 3,
            '\\' if quote != Some('\'') && rest[1..].starts_with(['\n', '"', '\'']) => length = 2,
            '"' | '\'' if is_code => quote = Some(character),
            _ if quote == Some(character) => quote = None,
            '<' if is_code && rest.starts_with("<<") => {
                length = rest.len() - rest.trim_start_matches('<').len();
                let word = rest[length..].trim_start_matches(['-', ' ', '\'', '"', '\\']);
                next_delimiter = (length == 2).then(|| &word[..measure_token(word)]);
            }
            '\n' | ';' | '&' | '|' => {
                if character == '\n' {
                    let line = rest[1..].lines().next().map(str::trim);
                    delimiter = delimiter.or(next_delimiter.take());
                    delimiter.take_if(|delimiter| line == Some(delimiter));
                }
                statements.push(std::mem::take(&mut tokens));
            }
            _ if is_separator(character) || character == ',' => {}
            _ => {
                length = measure_token(rest);
                let (text, end) = (&rest[..length], is_code.then_some(offset + length));
                tokens.push(Token { text, end });
                let toggles_quote = text.matches('"').count() % 2 == 1;
                if toggles_quote && delimiter.is_none() && quote != Some('\'') {
                    quote = quote.xor(Some('"'));
                }
            }
        }
        offset += length;
    }
    statements.push(tokens);
    statements
}

fn is_separator(character: char) -> bool {
    character.is_whitespace() || "\"'`;&|()<\\".contains(character)
}

/// Returns the length of the token that starts `text`. A `$(...)` or `${...}` belongs to its token,
/// except in `NAME=$(COMMAND ...)`, whose command may be a launcher.
fn measure_token(text: &str) -> usize {
    let (mut depth, mut previous) = (0_usize, ' ');
    for (index, character) in text.char_indices() {
        let is_assigned_command = || {
            let is_in_path = |c: char| c.is_ascii_alphanumeric() || "_-./".contains(c);
            let has_arguments = text[index + 1..]
                .trim_start_matches(is_in_path)
                .starts_with(' ');
            !text.starts_with('-') && text[..index].ends_with("=$") && has_arguments
        };
        match character {
            '(' if depth == 0 && is_assigned_command() => return index,
            '(' | '{' if depth > 0 || previous == '$' => depth += 1,
            ')' | '}' if depth > 0 => depth -= 1,
            // A quote inside a word, as in `"m-"$INDEX`, must not cut its value short.
            '"' if depth == 0 && previous != '=' && text[index + 1..].starts_with('$') => {}
            '-' if previous == '=' && text[index..].starts_with("--") => return index,
            _ if character == '\n' || (depth == 0 && is_separator(character)) => return index,
            _ => {}
        }
        previous = character;
    }
    text.len()
}

/// A reference to a variable, which the shell or the kubelet expands.
pub struct Reference<'a> {
    pub name: &'a str,
    /// As in `${NAME:-default}`. It is empty for `${NAME:+other}`.
    pub default: Option<&'a str>,
    /// The text after the reference.
    pub suffix: &'a str,
}

impl<'a> Reference<'a> {
    /// Returns every reference in `text`. Each `default` and `suffix` ends at the next `$`.
    pub fn find_all(text: &'a str) -> impl Iterator<Item = Self> {
        text.split('$').skip(1).map(Self::parse)
    }

    /// Parses the text that follows a `$`.
    pub fn parse(text: &'a str) -> Self {
        let inner = text.trim_start_matches(['{', '(']);
        let rest = inner.trim_start_matches(|c: char| c.is_ascii_alphanumeric() || c == '_');
        let (modifier, suffix) = match text.starts_with('{') {
            true => rest.split_once('}').unwrap_or((rest, "")),
            false => ("", rest.trim_start_matches(')')),
        };
        let default = match modifier.trim_start_matches(':').split_at_checked(1) {
            Some(("-" | "=", default)) => Some(default),
            Some(("+", _)) => Some(""),
            _ => None,
        };
        Self {
            name: &inner[..inner.len() - rest.len()],
            default,
            suffix: suffix.trim_start_matches('}'),
        }
    }
}
