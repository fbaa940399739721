//! Turns a file's bytes into plain lines, however it was saved or pasted.

const ESCAPE: char = '\x1b';

/// Decodes UTF-8, UTF-16 or UTF-32. Lines end in `\n`, every other blank is a space, and colour
/// codes are gone.
pub fn decode(bytes: &[u8]) -> String {
    let utf16 = |bytes: &[u8], unit: fn([u8; 2]) -> u16| {
        String::from_utf16_lossy(
            &bytes.as_chunks().0.iter().map(|&pair| unit(pair)).collect::<Vec<_>>(),
        )
    };
    // A dump is ASCII, so a wide encoding without a byte-order mark only adds NULs.
    let raw = match bytes {
        [0xFF, 0xFE, rest @ ..] => utf16(rest, u16::from_le_bytes),
        [0xFE, 0xFF, rest @ ..] => utf16(rest, u16::from_be_bytes),
        _ => String::from_utf8_lossy(bytes).into_owned(),
    };
    let mut text = String::with_capacity(raw.len());
    let mut chars = raw.chars().filter(|c| !matches!(c, '\0' | '\u{FEFF}' | '\u{200B}')).peekable();
    while let Some(c) = chars.next() {
        match c {
            ESCAPE if chars.next_if_eq(&'[').is_some() => {
                while chars.next_if(|c| matches!(c, '0'..='9' | ';' | '?')).is_some() {}
                chars.next_if(char::is_ascii_alphabetic);
            }
            '\r' if matches!(chars.peek(), Some('\n' | '\r')) => {}
            '\r' | '\n' => text.push('\n'),
            _ if c.is_whitespace() || c == char::REPLACEMENT_CHARACTER => text.push(' '),
            _ => text.push(c),
        }
    }
    text
}
