//! Reads a Linux image's release.

const BANNER: &[u8] = b"Linux version ";
// The x86 boot protocol's setup header.
const HEADER_MAGIC: usize = 0x202;
const KERNEL_VERSION: usize = 0x20E;
const KERNEL_VERSION_BASE: usize = 0x200;

/// The numbers in a release, so that 6.12 sorts after 6.9.
pub fn version(release: &str) -> Vec<u64> {
    release.split(|c: char| !c.is_ascii_digit()).filter_map(|part| part.parse().ok()).collect()
}

/// What `uname -r` will say under a bzImage or a vmlinux.
pub fn of(image: &[u8]) -> Option<&str> {
    let text = if image.get(HEADER_MAGIC..)?.starts_with(b"HdrS") {
        let pointer = u16::from_le_bytes(*image.get(KERNEL_VERSION..)?.first_chunk()?);
        image.get(KERNEL_VERSION_BASE + usize::from(pointer)..)?
    } else {
        let is_banner =
            |text: &[u8]| text.starts_with(BANNER) && text[BANNER.len()].is_ascii_digit();
        &image[image.windows(BANNER.len() + 1).position(is_banner)? + BANNER.len()..]
    };
    let word = text.split(|byte| !byte.is_ascii_graphic()).next()?;
    str::from_utf8(word).ok().filter(|word| !word.is_empty() && !word.contains('/'))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_release_is_read_from_either_kind_of_image() {
        let mut bzimage = vec![0; 0x300];
        bzimage[HEADER_MAGIC..][..4].copy_from_slice(b"HdrS");
        bzimage[KERNEL_VERSION + 1] = 1;
        assert_eq!(of(&bzimage), None);
        bzimage.extend(b"6.1.0-59-cloud-amd64 (builder) #1\0");
        assert_eq!(of(&bzimage), Some("6.1.0-59-cloud-amd64"));

        let mut vmlinux = vec![0; 0x300];
        vmlinux.extend(b"Linux version %s\0Linux version 6.12.1+ (builder)\0");
        assert_eq!(of(&vmlinux), Some("6.12.1+"));
        assert_eq!(of(b"short"), None);
    }
}
