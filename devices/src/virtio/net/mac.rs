//! A network device's Ethernet address.

use std::str::FromStr;
use std::{fmt, io};

use rustix::rand::{GetRandomFlags, getrandom};

const MULTICAST: u8 = 1;
const LOCALLY_ADMINISTERED: u8 = 2;

/// An address that an interface can have.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Mac(pub(super) [u8; 6]);

impl Mac {
    /// A locally administered address that no other guest is likely to have.
    pub fn random() -> io::Result<Self> {
        let mut bytes = [0; 6];
        getrandom(&mut bytes, GetRandomFlags::empty())?;
        bytes[0] = bytes[0] & !MULTICAST | LOCALLY_ADMINISTERED;
        Ok(Self(bytes))
    }
}

impl FromStr for Mac {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let byte = |pair: &str| {
            let is_hex = pair.len() == 2 && pair.bytes().all(|digit| digit.is_ascii_hexdigit());
            u8::from_str_radix(pair, 16).ok().filter(|_| is_hex)
        };
        let bytes = text.split(':').map(byte).collect::<Option<Vec<_>>>();
        match bytes.and_then(|bytes| <[u8; 6]>::try_from(bytes).ok()) {
            None => Err("a MAC address is six pairs of hex digits, such as 02:00:00:00:00:01"),
            Some([0, 0, 0, 0, 0, 0]) => Err("a MAC address cannot be zero; start it with 02"),
            Some([first, ..]) if first & MULTICAST != 0 => {
                Err("a MAC address whose first byte is odd is for multicast; start it with 02")
            }
            Some(bytes) => Ok(Self(bytes)),
        }
    }
}

impl fmt::Display for Mac {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0.map(|byte| format!("{byte:02x}")).join(":"))
    }
}
