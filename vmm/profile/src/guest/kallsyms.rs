//! Decodes the table behind `/proc/kallsyms` from a kernel's image, so the guest need not print it.
//!
//! The table's parts have no header. They are found from the one that is easy to recognise: the 256
//! tokens from which names are made, where each digit stands for itself. Each part starts on a
//! multiple of 8. Linux 6.4 moved the addresses from the front to the back:
//!
//! ```text
//! [offsets, base] count, names, markers, ..., tokens, token index [offsets, base]
//! ```

use memchr::memmem;

use super::kernel::IMAGE_WINDOW;

const DIGITS: &[u8] = b"0\x001\x002\x003\x004\x005\x006\x007\x008\x009\x00";
const TOKENS: usize = 256;
const ALIGNMENT: usize = 8;
/// A marker gives the place of every so-manyth name.
const NAMES_PER_MARKER: usize = 256;
const PLAUSIBLE_COUNTS: std::ops::Range<u64> = 512..1 << 20;
/// How many look-alikes of a part are tried.
const ATTEMPTS: usize = 16;
const LONGEST_TOKEN: usize = 128;
const LONGEST_NAME: usize = 512;
const LARGEST_OUTPUT: usize = 64 << 20;

/// A line of `/proc/kallsyms`.
#[derive(Debug, PartialEq)]
pub struct Symbol {
    /// Where it is.
    pub address: u64,
    /// The letter that `nm` would print.
    pub kind: u8,
    /// What it is called.
    pub name: String,
}

impl Symbol {
    /// Marks of a section's start, and of the padding before a function, are no functions.
    pub fn is_function(&self) -> bool {
        let is_mark = matches!(&*self.name, "_text" | "_stext")
            || self.name.starts_with("__pfx_")
            || self.name.ends_with("_text_start");
        b"tTwW".contains(&self.kind) && !is_mark
    }
}

/// The symbols of the kernel whose image this is.
pub fn decode(image: &[u8]) -> Option<Vec<Symbol>> {
    memmem::find_iter(image, DIGITS).take(ATTEMPTS).find_map(|digits| {
        let tokens = Tokens::around(image, digits)?;
        let (count_at, names) = find_names(image, tokens.start)?;
        let size = (4 * names.len()).next_multiple_of(ALIGNMENT);
        let addresses = [Some(tokens.index_end), count_at.checked_sub(size + 8)]
            .into_iter()
            .find_map(|offsets| addresses(image, offsets?, names.len()))?;
        expand(&addresses, &names, &tokens.texts)
    })
}

fn integer<const N: usize>(image: &[u8], at: usize) -> Option<[u8; N]> {
    image.get(at..)?.first_chunk().copied()
}

struct Tokens<'a> {
    start: usize,
    index_end: usize,
    texts: Vec<&'a [u8]>,
}

impl<'a> Tokens<'a> {
    fn around(image: &'a [u8], digits: usize) -> Option<Self> {
        let text_at = |at: usize| {
            let rest = image.get(at..)?;
            Some(&rest[..rest.iter().take(LONGEST_TOKEN).position(|&byte| byte == 0)?])
        };
        let zero = usize::from(b'0');
        let end = (zero..TOKENS).try_fold(digits, |at, _| Some(at + text_at(at)?.len() + 1))?;
        let index = end.next_multiple_of(ALIGNMENT);
        let offset = |token| integer(image, index + 2 * token).map(u16::from_le_bytes);
        let start = digits.checked_sub(offset(zero)?.into())?;
        (offset(0)? == 0 && offset(zero + 1)? == offset(zero)?.wrapping_add(2)).then_some(())?;
        let texts = (0..TOKENS).map(|token| text_at(start + usize::from(offset(token)?)));
        Some(Self { start, index_end: index + 2 * TOKENS, texts: texts.collect::<Option<_>>()? })
    }
}

/// Searches back for a count that is followed by so many names, and then by markers that agree.
fn find_names(image: &[u8], tokens: usize) -> Option<(usize, Vec<&[u8]>)> {
    let places = (0..tokens / ALIGNMENT).rev().map(|index| index * ALIGNMENT);
    let counts = places.filter_map(|at| Some((at, u64::from_le_bytes(integer(image, at)?))));
    let mut plausible = counts.filter(|(_, count)| PLAUSIBLE_COUNTS.contains(count)).take(ATTEMPTS);
    plausible.find_map(|(count_at, count)| {
        let (first, mut names, mut second_marker) = (count_at + ALIGNMENT, Vec::new(), 0);
        let mut rest = image.get(first..tokens)?;
        for index in 0..count as usize {
            if index == NAMES_PER_MARKER {
                second_marker = tokens - rest.len() - first;
            }
            let (length, after) = match rest {
                [low @ 0x80..=0xFF, high, after @ ..] => {
                    (usize::from(low & 0x7F) | usize::from(*high) << 7, after)
                }
                [length, after @ ..] => (usize::from(*length), after),
                [] => return None,
            };
            let name;
            (name, rest) = after.split_at_checked(length)?;
            names.push(name);
        }
        let markers = (tokens - rest.len()).next_multiple_of(ALIGNMENT);
        let first_two = u64::from_le_bytes(integer(image, markers)?);
        (first_two == (second_marker as u64) << 32).then_some((count_at, names))
    })
}

fn addresses(image: &[u8], at: usize, count: usize) -> Option<Vec<u64>> {
    let base = u64::from_le_bytes(integer(image, (at + 4 * count).next_multiple_of(ALIGNMENT))?);
    IMAGE_WINDOW.contains(&base).then_some(())?;
    let offsets = image[at..].as_chunks().0[..count].iter().map(|&bytes| i32::from_le_bytes(bytes));
    // With CONFIG_KALLSYMS_ABSOLUTE_PERCPU, only negative offsets count from the base.
    let has_absolutes = offsets.clone().next_back()? < 0;
    let address = |offset: i32| match offset {
        ..0 if has_absolutes => base.wrapping_add(!offset as u64),
        _ if has_absolutes => offset as u64,
        _ => base.wrapping_add((offset as u32).into()),
    };
    Some(offsets.map(address).collect())
}

fn expand(addresses: &[u64], names: &[&[u8]], tokens: &[&[u8]]) -> Option<Vec<Symbol>> {
    let (mut symbols, mut size) = (Vec::new(), 0);
    for (&address, name) in addresses.iter().zip(names) {
        let expanded = name.iter().flat_map(|&token| tokens[usize::from(token)]).copied();
        let mut letters = expanded.take(LONGEST_NAME).take_while(u8::is_ascii_graphic);
        if let Some(kind) = letters.next() {
            let name: String = letters.map(char::from).collect();
            size += size_of::<Symbol>() + name.len();
            symbols.push(Symbol { address, kind, name });
        }
        (size <= LARGEST_OUTPUT).then_some(())?;
    }
    Some(symbols)
}

#[cfg(test)]
mod tests {
    use super::*;

    const BASE: u64 = 0xFFFF_FFFF_9A00_0000;
    const COUNT: u32 = 601;

    /// A table whose tokens are single characters, for functions `f0`, `f1`, ... 16 bytes apart.
    fn image(has_addresses_first: bool, has_absolutes: bool) -> Vec<u8> {
        let (mut names, mut markers) = (Vec::new(), Vec::new());
        for index in 0..COUNT {
            if (index as usize).is_multiple_of(NAMES_PER_MARKER) {
                markers.extend((names.len() as u32).to_le_bytes());
            }
            let name = format!("Tf{index}");
            names.push(name.len() as u8);
            names.extend(name.bytes());
        }
        let offset = |index: u32| if has_absolutes { !(16 * index) } else { 16 * index };
        let offsets = (0..COUNT).flat_map(|index| offset(index).to_le_bytes()).collect();
        let mut parts = [
            offsets,
            BASE.to_le_bytes().to_vec(),
            COUNT.to_le_bytes().to_vec(),
            names,
            markers,
            (0..=255).flat_map(|token: u8| [token.max(1), 0]).collect(),
            (0..256).flat_map(|token: u16| (2 * token).to_le_bytes()).collect(),
        ];
        parts.rotate_left(if has_addresses_first { 0 } else { 2 });
        parts.iter_mut().for_each(|part| part.resize(part.len().next_multiple_of(8), 0));
        [vec![0xCC; 4096], parts.concat()].concat()
    }

    #[test]
    fn each_layout_is_decoded() {
        for (has_addresses_first, has_absolutes) in [(true, true), (false, true), (false, false)] {
            let symbols = decode(&image(has_addresses_first, has_absolutes)).unwrap();
            assert_eq!(symbols.len(), COUNT as usize);
            let last = Symbol { address: BASE + 0x2580, kind: b'T', name: "f600".into() };
            assert_eq!(symbols[600], last);
        }
    }

    #[test]
    fn damage_never_panics() {
        let mut random = fastrand::Rng::with_seed(7);
        for round in 0..2000 {
            let mut image = image(round % 2 == 0, true);
            image.truncate(image.len() - if round % 5 == 0 { random.usize(..4096) } else { 0 });
            for _ in 0..random.usize(..8) {
                let at = random.usize(4096..image.len());
                image[at] = random.u8(..);
            }
            assert!(decode(&image).map_or(0, |symbols| symbols.len()) <= image.len());
        }
    }
}
