//! Replaces the credentials in URLs with `***`, so that text from a user can be logged.
//!
//! The input is often malformed, which is why it is being reported: a password may contain an
//! unescaped `/`, `,` or `@`. So this scans text, and does not parse URLs.

const PLACEHOLDER: &str = "***";
/// A query parameter is a credential if its name contains one of these.
const SECRET_PARAMETERS: [&str; 8] = [
    "auth",
    "credential",
    "key",
    "pass",
    "pwd",
    "secret",
    "sig",
    "token",
];

/// Redacts the userinfo and the secret query parameters of every URL in `text`.
pub fn redact_credentials(text: &str) -> String {
    let mut redacted = String::new();
    for part in redact_userinfo(text).split_inclusive(['?', '&', ';', ' ', '\n']) {
        match part.split_once('=') {
            Some((name, value))
                if redacted.ends_with(['?', '&', ';']) && is_secret_parameter(name) =>
            {
                let separator = value.strip_suffix(['&', ';', ' ', '\n']);
                let separator = separator.map_or("", |secret| &value[secret.len()..]);
                redacted.extend([name, "=", PLACEHOLDER, separator]);
            }
            _ => redacted.push_str(part),
        }
    }
    redacted
}

fn is_secret_parameter(name: &str) -> bool {
    let name = name.to_ascii_lowercase();
    SECRET_PARAMETERS.iter().any(|word| name.contains(word))
}

/// Redacts `USER:PASSWORD` before an `@`. A list of valid targets is returned unchanged.
pub fn redact_userinfo(text: &str) -> String {
    let mut redacted = String::new();
    for segment in text.split_inclusive("://") {
        let userinfo = segment.rfind('@').and_then(|end| {
            let start = find_userinfo_start(&redacted, segment, end)?;
            Some((start, end))
        });
        match userinfo {
            Some((start, end)) => {
                redacted.extend([&segment[..start], PLACEHOLDER, &segment[end..]]);
            }
            None => redacted.push_str(segment),
        }
    }
    redacted
}

/// `segment` follows `prefix`, and has its last `@` at the index `end`.
fn find_userinfo_start(prefix: &str, segment: &str, end: usize) -> Option<usize> {
    let (before, after) = segment.split_at(end);
    if prefix.is_empty() {
        // There is no scheme. `IMAGE:TAG@sha256:DIGEST` has the same form as `USER:PASSWORD@HOST`.
        let start = before.rfind([' ', ',', '\n']).map_or(0, |index| index + 1);
        let has_password = before[start..].contains(':') && !after.starts_with("@sha256:");
        return has_password.then_some(start);
    }
    let is_http = prefix.to_ascii_lowercase().ends_with("http://");
    let is_in_path = before
        .split_once(['/', '?', '#'])
        .is_some_and(|(authority, _)| is_host_and_port(authority));
    (!is_http || !is_in_path).then_some(0)
}

fn is_host_and_port(authority: &str) -> bool {
    let after_brackets = authority.rsplit(']').next().unwrap_or_default();
    let port = after_brackets.split_once(':').map(|(_, port)| port);
    !authority.contains('@') && port.is_none_or(|port| port.parse::<u16>().is_ok())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn credentials_are_redacted() {
        for (text, expected) in [
            ("postgres://user:secret@db/x", "postgres://***@db/x"),
            ("redis://:1/a,b@c d@db", "redis://***@db"),
            ("http://user:a/b@m/", "http://***@m/"),
            ("https://token@m", "https://***@m"),
            ("a:1,user:secret@db:2", "a:1,***@db:2"),
            ("x://a:b@c,y://d:e@f", "x://***@c,y://***@f"),
            ("http://m/?a=1&Token=b&c=2", "http://m/?a=1&Token=***&c=2"),
            ("x://db:1;password=b;c=2", "x://db:1;password=***;c=2"),
            ("x://db?password=b m:1", "x://db?password=*** m:1"),
        ] {
            assert_eq!(redact_credentials(text), expected);
        }
    }

    #[test]
    fn text_without_credentials_is_unchanged() {
        for text in [
            "http://m:80/models/a@v1?full=1",
            "http://[::1]/a@b",
            "registry/image:1@sha256:00",
            "user@host",
            "key=value",
        ] {
            assert_eq!(redact_credentials(text), text);
        }
    }
}
