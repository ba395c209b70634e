//! Parses durations, booleans, counts and choices, and formats the errors about them.
//!
//! Flags, variables, ConfigMaps and annotations all use these parsers, so they accept the same text.

use std::time::Duration;

use strum::VariantNames;

use super::credentials::redact_credentials;

/// Keeps every deadline far from overflowing the clock.
const MAX_DURATION: Duration = Duration::from_secs(10 * 365 * 24 * 3600);
const DURATION_LIMIT_ERROR: &str = "expected a duration of at most 10 years";
const UNEXPANDED_VARIABLE_HINT: &str = "; a variable was not expanded, as Kubernetes expands $(NAME) \
                          only if the same container defines NAME first";

/// Parses `90`, `90s` or `1m30s`.
pub fn parse_duration(text: &str) -> Result<Duration, String> {
    // humantime would read `5M` as five months.
    if text.contains('M') {
        return Err("'M' is ambiguous; write minutes as in 5m".into());
    }
    // humantime can panic on sums near the end of its range, which only a very long number reaches.
    let mut numbers = text.split(|c: char| !c.is_ascii_digit() && !c.is_whitespace());
    if numbers.any(|digits| digits.len() > 12) {
        return Err(DURATION_LIMIT_ERROR.into());
    }
    let is_bare_number = text.chars().all(|c| c.is_ascii_digit() || c == '.');
    let unit = if is_bare_number { "s" } else { "" };
    let parsed = humantime::parse_duration(&format!("{text}{unit}"))
        .or_else(|_| humantime::parse_duration(&convert_fractional_hours(text)));
    match parsed {
        Ok(duration) if duration <= MAX_DURATION => Ok(duration),
        Ok(_) => Err(DURATION_LIMIT_ERROR.into()),
        Err(_) => Err("expected a duration such as 90s or 5m".into()),
    }
}

/// Rewrites each fraction of an hour in nanoseconds. humantime accepts only a fraction that equals
/// whole seconds, which `0.333h` does not.
fn convert_fractional_hours(text: &str) -> String {
    let convert_term = |term: &str| {
        let (whole, fraction) = term.trim().strip_suffix('h')?.split_once('.')?;
        let scale = 10u64.checked_pow(fraction.len().try_into().ok()?)?;
        let nanoseconds = fraction
            .parse::<u64>()
            .ok()?
            .checked_mul(3_600_000_000_000 / scale)?;
        Some(format!("{whole}h{nanoseconds}ns"))
    };
    let terms = text.split_inclusive(|c: char| c.is_ascii_alphabetic());
    terms
        .map(|term| convert_term(term).unwrap_or_else(|| term.to_owned()))
        .collect()
}

pub fn parse_bool(text: &str) -> Result<bool, String> {
    match text.to_ascii_lowercase().as_str() {
        "true" | "yes" | "on" | "1" => Ok(true),
        "false" | "no" | "off" | "0" => Ok(false),
        _ => Err("expected true or false".into()),
    }
}

pub fn parse_index(text: &str) -> Result<u32, String> {
    text.parse()
        .map_err(|_| "expected a whole number, 0 or more".into())
}

pub fn parse_count(text: &str) -> Result<u32, String> {
    match text.parse() {
        Ok(count) if count > 0 => Ok(count),
        _ => Err("expected a whole number, 1 or more".into()),
    }
}

/// Returns the value in `choices` whose name equals `text`, ignoring case.
pub fn parse_choice<T: Copy>(text: &str, choices: &[(&str, T)]) -> Result<T, String> {
    choices
        .iter()
        .find(|(name, _)| name.eq_ignore_ascii_case(text))
        .map(|(_, value)| *value)
        .ok_or_else(|| format_choices(&Vec::from_iter(choices.iter().map(|(name, _)| *name))))
}

/// Returns the error for a text that names no variant of `T`. This is strum's `parse_err_fn`.
pub fn describe_variants<T: VariantNames>(_text: &str) -> String {
    format_choices(T::VARIANTS)
}

fn format_choices(names: &[&str]) -> String {
    format!("expected one of {}", names.join(", "))
}

/// Returns `ORIGIN "VALUE": PROBLEM`, the format of every error about a value. The value is
/// redacted and truncated.
pub fn format_value_error(origin: &str, value: &str, problem: &str) -> String {
    let value = redact_credentials(value);
    let truncated: String = value.chars().take(100).collect();
    let ellipsis = if truncated.len() < value.len() {
        "..."
    } else {
        ""
    };
    // A value of several words may be a script, where `$` belongs.
    let hint = if value.contains('$') && !value.contains(char::is_whitespace) {
        UNEXPANDED_VARIABLE_HINT
    } else {
        ""
    };
    format!("{origin} {truncated:?}{ellipsis}: {problem}{hint}")
}

/// For an unknown `name`, suggests the closest of `known_names`, or else lists them all.
pub fn suggest_name(name: &str, known_names: &[&str]) -> String {
    let name: String = name
        .chars()
        .take(64)
        .map(|c| c.to_ascii_lowercase())
        .collect();
    let get_distance = |other: &str| strsim::levenshtein(&name, &other.to_ascii_lowercase());
    match known_names.iter().min_by_key(|other| get_distance(other)) {
        Some(closest) if get_distance(closest) <= 2 => format!("did you mean {closest}?"),
        _ => format_choices(known_names),
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use proptest::prelude::*;

    #[test]
    fn fractional_durations_parse_and_invalid_durations_fail() {
        assert_eq!(parse_duration("1.5"), Ok(Duration::from_millis(1500)));
        assert_eq!(
            parse_duration("1.333h 1s"),
            Ok(Duration::from_millis(4_799_800))
        );
        for text in [
            "",
            "-1",
            "5M",
            "3 parsecs",
            "1.2.3",
            "11y",
            "18446744073709551615s 1000000000ns",
        ] {
            assert!(parse_duration(text).is_err(), "{text}");
        }
    }

    #[test]
    fn misspelled_name_gets_the_closest_suggestion() {
        assert_eq!(
            suggest_name("timout", &["probe", "timeout"]),
            "did you mean timeout?"
        );
        assert_eq!(
            suggest_name("colour", &["probe", "timeout"]),
            "expected one of probe, timeout"
        );
    }

    proptest! {
        #[test]
        fn equivalent_duration_formats_parse_equally(seconds in 0..1_000_000u64) {
            let in_two_units = format!("{}m{}s", seconds / 60, seconds % 60);
            for text in [format!("{seconds}"), format!("{seconds}s"), in_two_units] {
                prop_assert_eq!(parse_duration(&text), Ok(Duration::from_secs(seconds)));
            }
        }

        #[test]
        fn accepted_durations_are_bounded(text in "([0-9. ]{0,22}(ns|ms|s|m|h|y|é)?){1,3}") {
            prop_assert!(parse_duration(&text).unwrap_or_default() <= MAX_DURATION);
        }

        #[test]
        fn booleans_ignore_case(yes in "(?i-u)true|yes|on", no in "(?i-u)false|no|off") {
            prop_assert_eq!((parse_bool(&yes), parse_bool(&no)), (Ok(true), Ok(false)));
        }

        #[test]
        fn numbers_are_checked_against_their_range(number in -3..4i64) {
            prop_assert_eq!(parse_index(&number.to_string()).is_ok(), number >= 0);
            prop_assert_eq!(parse_count(&number.to_string()).is_ok(), number >= 1);
        }
    }
}
