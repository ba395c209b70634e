//! Sanitizes text from a pod or a user before it is shown in a terminal, an Event or a status.

const ESCAPE: char = '\x1b';

/// Removes ANSI escape sequences, and replaces control characters other than tab and newline with
/// spaces. A carriage return, as in a progress bar, becomes a newline.
pub fn strip_control_sequences(text: &str) -> String {
    let mut output = String::with_capacity(text.len());
    let mut input = text.chars().peekable();
    while let Some(c) = input.next() {
        match c {
            // CSI: a colour or a cursor movement.
            ESCAPE if input.next_if_eq(&'[').is_some() => {
                while input.next_if(|c| matches!(c, ' '..='?')).is_some() {}
                input.next_if(|c| matches!(c, '@'..='~'));
            }
            // OSC: a window title or a hyperlink.
            ESCAPE if input.next_if_eq(&']').is_some() => {
                while input.next_if(|c| !c.is_control()).is_some() {}
                input.next_if_eq(&'\x07');
            }
            ESCAPE => {
                while input.next_if(|c| matches!(c, ' '..='/')).is_some() {}
                input.next_if(|c| matches!(c, '0'..='~'));
            }
            '\r' if input.peek() == Some(&'\n') || output.ends_with('\n') => {}
            '\r' | '\n' => output.push('\n'),
            '\t' => output.push(c),
            // Bidirectional overrides, which reorder the surrounding text.
            '\u{202a}'..='\u{202e}' | '\u{2066}'..='\u{2069}' => output.push(' '),
            _ if c.is_control() => output.push(' '),
            _ => output.push(c),
        }
    }
    output
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn escape_sequences_and_control_characters_are_removed() {
        for (input, expected) in [
            ("\x1b[1;31mError\x1b[0m\x1b(B: é\n\tat", "Error: é\n\tat"),
            ("\x1b]0;title\x07a\x1b]8;;url\x1b\\b", "ab"),
            ("\x1b]never ended\nnext", "\nnext"),
            ("10%\r20%\r\n\rend", "10%\n20%\nend"),
            ("a\0b\u{9b}c\u{202e}d\x1b", "a b c d"),
        ] {
            assert_eq!(strip_control_sequences(input), expected);
            assert_eq!(strip_control_sequences(expected), expected);
        }
    }
}
