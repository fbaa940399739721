//! Conversions between the byte slices of a bus access and register values.
//!
//! The guest picks an access's size and offset, so none of these can fail.

/// The little-endian value of the first eight bytes of `data`, zero-extended.
pub fn value_of(data: &[u8]) -> u64 {
    let mut bytes = [0; 8];
    read_from(data, 0, &mut bytes);
    u64::from_le_bytes(bytes)
}

/// Fills `data` with `value`, little-endian, truncated or zero-extended to fit.
pub fn fill(data: &mut [u8], value: u64) {
    read_from(&value.to_le_bytes(), 0, data);
}

/// Fills `data` from `source` at `offset`. Bytes past the end of `source` read as zero.
pub fn read_from(source: &[u8], offset: u64, data: &mut [u8]) {
    let tail = usize::try_from(offset).ok().and_then(|at| source.get(at..)).unwrap_or_default();
    let (present, absent) = data.split_at_mut(tail.len().min(data.len()));
    present.copy_from_slice(&tail[..present.len()]);
    absent.fill(0);
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn any_size_and_offset_is_served() {
        assert_eq!(value_of(&[1, 2]), 0x0201);
        assert_eq!(value_of(&[0xFF; 16]), u64::MAX);

        let mut data = [0xAA; 4];
        read_from(&[1, 2, 3], 1, &mut data);
        assert_eq!(data, [2, 3, 0, 0]);
        read_from(&[1, 2, 3], u64::MAX, &mut data);
        assert_eq!(data, [0; 4]);
    }
}
