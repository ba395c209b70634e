//! Parses and expands host ranges in Slurm's syntax, such as `w-[0-3].w` and `gpu[07-09,12]:22`.

use std::str::FromStr;

const RANGE_SYNTAX_ERROR: &str = "expected a range such as w-[0-3] or gpu[07-09,12]";

/// Splits `text` at white space, and at commas outside brackets.
pub fn split_list(text: &str) -> impl Iterator<Item = &str> {
    let mut in_brackets = false;
    let is_separator = move |c: char| {
        if c == '[' || c == ']' || c.is_whitespace() {
            in_brackets = c == '[';
        }
        c.is_whitespace() || (c == ',' && !in_brackets)
    };
    text.split(is_separator).filter(|item| !item.is_empty())
}

/// `07-09`, or `12`.
#[derive(Debug)]
struct NumberRange {
    first: u64,
    count: u64,
    /// The digit count of the first number. Every number is zero-padded to it.
    width: usize,
}

impl FromStr for NumberRange {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let (from, to) = text.split_once('-').unwrap_or((text, text));
        let (first, last) = (parse_number(from)?, parse_number(to)?);
        if last < first {
            return Err(format!("the range {text} runs backwards"));
        }
        Ok(Self {
            first,
            count: (last - first).saturating_add(1),
            width: from.len(),
        })
    }
}

fn parse_number(digits: &str) -> Result<u64, String> {
    match digits.parse() {
        Ok(number) if !digits.starts_with('+') && digits.len() <= 20 => Ok(number),
        _ => Err(RANGE_SYNTAX_ERROR.into()),
    }
}

/// One pair of brackets, and the text before it.
#[derive(Debug)]
struct BracketGroup {
    prefix: String,
    ranges: Vec<NumberRange>,
}

impl BracketGroup {
    fn count(&self) -> u64 {
        let counts = self.ranges.iter().map(|range| range.count);
        counts.fold(0, u64::saturating_add)
    }

    fn format_item(&self, mut index: u64) -> String {
        for range in &self.ranges {
            if index < range.count {
                let (number, width) = (range.first + index, range.width);
                return format!("{}{number:0width$}", self.prefix);
            }
            index -= range.count;
        }
        unreachable!("the index is below the count")
    }
}

/// A pattern for one or more targets. It can be counted without being expanded.
#[derive(Debug)]
pub struct HostRange {
    groups: Vec<BracketGroup>,
    suffix: String,
}

impl HostRange {
    /// Returns the number of targets, which is at least 1.
    pub fn count(&self) -> u64 {
        let counts = self.groups.iter().map(BracketGroup::count);
        counts.fold(1, u64::saturating_mul)
    }

    /// Returns each target. The last pair of brackets varies fastest.
    pub fn expand(&self) -> impl Iterator<Item = String> {
        (0..self.count()).map(|mut index| {
            let mut parts = vec![self.suffix.clone()];
            for group in self.groups.iter().rev() {
                parts.push(group.format_item(index % group.count()));
                index /= group.count();
            }
            parts.reverse();
            parts.concat()
        })
    }
}

impl FromStr for HostRange {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let (mut rest, path) = text.split_at(find_path_start(text));
        let mut groups = Vec::new();
        while let Some((prefix, after)) = rest.split_once('[') {
            let (inside, after) = after.split_once(']').ok_or("a '[' has no ']'")?;
            let is_ipv6_address = inside.contains(':');
            if is_ipv6_address {
                break;
            }
            groups.push(BracketGroup {
                prefix: prefix.to_owned(),
                ranges: inside
                    .split(',')
                    .map(str::parse)
                    .collect::<Result<_, _>>()?,
            });
            rest = after;
        }
        let suffix = format!("{rest}{path}");
        Ok(Self { groups, suffix })
    }
}

/// Returns the index at which a URL's path or query starts, where brackets are literal. For any
/// other `text`, returns its length.
fn find_path_start(text: &str) -> usize {
    let Some((_, rest)) = text.split_once("://") else {
        return text.len();
    };
    let host_length = rest.find(['/', '?', '#']).unwrap_or(rest.len());
    text.len() - rest.len() + host_length
}

#[cfg(test)]
mod tests {
    use super::*;

    fn expand(list: &str) -> String {
        let mut targets = Vec::new();
        for item in split_list(list) {
            targets.extend(item.parse::<HostRange>().unwrap().expand());
        }
        targets.join(" ")
    }

    #[test]
    fn ranges_expand_in_order_and_keep_their_zeros() {
        for (list, expected) in [
            ("w-[0-2].w", "w-0.w w-1.w w-2.w"),
            (
                "gpu[08-10,12]:22,db",
                "gpu08:22 gpu09:22 gpu10:22 gpu12:22 db",
            ),
            ("n[9-10]", "n9 n10"),
            ("r[1-2]n[1,3]", "r1n1 r1n3 r2n1 r2n3"),
            ("10.0.0.[1-2]", "10.0.0.1 10.0.0.2"),
            ("[::1],[fd00::1]:22", "[::1] [fd00::1]:22"),
            ("http://w[1-2]/a[0]", "http://w1/a[0] http://w2/a[0]"),
        ] {
            assert_eq!(expand(list), expected);
        }
    }

    #[test]
    fn huge_range_is_counted_without_overflow() {
        let range: HostRange = "a[0-18446744073709551615]b[0-9]".parse().unwrap();
        assert_eq!(range.count(), u64::MAX);
        assert_eq!(range.expand().next().unwrap(), "a0b0");
    }

    #[test]
    fn errors_name_the_cause() {
        for (text, cause) in [
            ("w[3-1]", "backwards"),
            ("w[1-3", "no ']'"),
            ("w[]", "such as"),
            ("w[1,]", "such as"),
            ("w[a-c]", "such as"),
            ("w[1-2-3]", "such as"),
            ("w[[1]]", "such as"),
        ] {
            let error = text.parse::<HostRange>().unwrap_err();
            assert!(error.contains(cause), "{text}: {error}");
        }
    }
}
