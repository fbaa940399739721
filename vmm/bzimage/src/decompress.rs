//! The compression formats of a bzImage's payload. In each, the last four bytes give the unpacked size.

use std::io::Read;

use flate2::bufread::GzDecoder;

use crate::Corrupt;

const GZIP_MAGIC: &[u8] = &[0x1F, 0x8B];
pub(crate) const LZ4_LEGACY_MAGIC: &[u8] = &[0x02, 0x21, 0x4C, 0x18];
const ZSTD_MAGIC: &[u8] = &[0x28, 0xB5, 0x2F, 0xFD];

/// Decompresses `payload`, if its format is known.
pub(crate) fn decompress(payload: &[u8], limit: usize) -> Result<Option<Vec<u8>>, Corrupt> {
    let Some((stream, size)) = payload.split_last_chunk() else { return Ok(None) };
    // The size is part of gzip's own trailer, and is appended to the others.
    let (decode, input): (Decoder, _) = match stream {
        _ if stream.starts_with(GZIP_MAGIC) => (gzip, payload),
        _ if stream.starts_with(LZ4_LEGACY_MAGIC) => (lz4, &stream[LZ4_LEGACY_MAGIC.len()..]),
        _ if stream.starts_with(ZSTD_MAGIC) => (zstd, stream),
        _ => return Ok(None),
    };
    let size = u32::from_le_bytes(*size) as usize;
    if size > limit {
        return Err(Corrupt::because(format_args!("it claims to hold {size} bytes")));
    }
    let mut output = vec![0; size];
    if decode(input, &mut output)? != size {
        return Err(Corrupt::because("it does not have the size that it claims"));
    }
    Ok(Some(output))
}

/// Decodes into a buffer, and returns the size of the result.
type Decoder = fn(&[u8], &mut [u8]) -> Result<usize, Corrupt>;

fn gzip(input: &[u8], output: &mut [u8]) -> Result<usize, Corrupt> {
    let mut decoder = GzDecoder::new(input);
    decoder.read_exact(output).map_err(Corrupt::because)?;
    // Reading on to the end checks the CRC.
    Ok(output.len() + decoder.read(&mut [0]).map_err(Corrupt::because)?)
}

/// LZ4's legacy frame is a run of independent blocks, each after its compressed length.
fn lz4(mut input: &[u8], output: &mut [u8]) -> Result<usize, Corrupt> {
    let mut size = 0;
    while let Some((length, rest)) = input.split_first_chunk() {
        let (block, rest) = rest
            .split_at_checked(u32::from_le_bytes(*length) as usize)
            .ok_or_else(|| Corrupt::because("a block runs past its end"))?;
        size += lz4_flex::decompress_into(block, &mut output[size..]).map_err(Corrupt::because)?;
        input = rest;
    }
    Ok(size)
}

fn zstd(input: &[u8], output: &mut [u8]) -> Result<usize, Corrupt> {
    zstd::bulk::decompress_to_buffer(input, output).map_err(Corrupt::because)
}
