//! The values of `--disk` and `--net`.

use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;
use std::str::FromStr;

use clap::builder::{OsStringValueParser, TypedValueParser};
use clap::{Args, ValueHint};

use crate::spec::{DiskSpec, NetSpec};

/// The machine's disks, network devices and entropy device.
#[derive(Clone, Debug, Default, Args)]
pub struct PeripheralOptions {
    /// Add a raw image or a block device as a virtio disk, with ,ro read-only; may be repeated
    #[arg(long = "disk", value_name = "FILE[,ro]", value_hint = ValueHint::FilePath)]
    #[arg(value_parser = OsStringValueParser::new().try_map(DiskSpec::parse))]
    pub disks: Vec<DiskSpec>,

    /// With --restore, vouch that each disk holds just what it held at the snapshot
    #[arg(long, requires = "disks")]
    pub disks_unchanged: bool,

    /// Add a virtio network device on an existing tap; may be repeated
    #[arg(long = "net", value_name = "tap=NAME[,mac=ADDRESS]")]
    pub nets: Vec<NetSpec>,

    /// Add a virtio entropy device; --disk and --net each imply it
    #[arg(long)]
    pub entropy: bool,
}

impl PeripheralOptions {
    pub fn has_entropy(&self) -> bool {
        self.entropy || !self.disks.is_empty() || !self.nets.is_empty()
    }

    /// The Linux modules that drive these devices.
    pub fn drivers(&self) -> impl Iterator<Item = &'static str> {
        let drivers = [
            (!self.disks.is_empty(), "virtio_blk"),
            (!self.nets.is_empty(), "virtio_net"),
            (self.has_entropy(), "virtio_rng"),
        ];
        drivers.into_iter().filter_map(|(is_wanted, name)| is_wanted.then_some(name))
    }

    pub fn images(&self) -> impl Iterator<Item = &PathBuf> + Clone {
        self.disks.iter().map(|disk| &disk.path)
    }
}

impl DiskSpec {
    /// The last comma starts the option, so that a mistyped `ro` is never taken for part of a name.
    fn parse(text: OsString) -> Result<Self, String> {
        let text = text.as_bytes();
        let comma = text.iter().rposition(|&byte| byte == b',').unwrap_or(text.len());
        let (path, option) = text.split_at(comma);
        let is_read_only = match option {
            b"" | b",rw" => false,
            b",ro" => true,
            _ => {
                return Err(format!(
                    "{:?} is no option; use ro, or end a name that has a comma in it with ,rw",
                    OsStr::from_bytes(&option[1..])
                ));
            }
        };
        if path.is_empty() {
            return Err("name the image, as in --disk root.img".into());
        }
        Ok(Self { path: OsStr::from_bytes(path).into(), is_read_only })
    }
}

impl FromStr for NetSpec {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let (mut tap, mut mac) = (None, None);
        for option in text.split(',') {
            let (name, is_repeated) = match option.split_once('=') {
                Some(("tap", name)) => ("tap", tap.replace(interface_name(name)?).is_some()),
                Some(("mac", address)) => ("mac", mac.replace(address.parse()?).is_some()),
                _ => return Err(format!("{option:?} is no option; write tap=NAME[,mac=ADDRESS]")),
            };
            if is_repeated {
                return Err(format!("{name} is given twice; keep one, or repeat --net"));
            }
        }
        Ok(Self { tap: tap.ok_or("name the tap, as in --net tap=tap0")?, mac })
    }
}

fn interface_name(name: &str) -> Result<String, &'static str> {
    let is_allowed = |c: char| !c.is_whitespace() && !c.is_control() && !"/:%".contains(c);
    ((1..libc::IFNAMSIZ).contains(&name.len()) && name.chars().all(is_allowed))
        .then(|| name.to_owned())
        .ok_or("a tap's name is 1 to 15 bytes long, with no space, slash, colon or percent sign")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_disk_is_a_name_and_at_most_one_option() {
        for (text, path, is_read_only) in [
            (&b"a.img"[..], &b"a.img"[..], false),
            (b"a.img,ro", b"a.img", true),
            (b"a,ro,rw", b"a,ro", false),
            (b"\xFF,b,ro", b"\xFF,b", true),
        ] {
            let expected = DiskSpec { path: OsStr::from_bytes(path).into(), is_read_only };
            assert_eq!(DiskSpec::parse(OsStr::from_bytes(text).into()), Ok(expected));
        }
        for (text, hint) in
            [("", "name the"), (",ro", "name the"), ("a,", "no option"), ("a,readonly", "use ro")]
        {
            let error = DiskSpec::parse(text.into()).unwrap_err();
            assert!(error.contains(hint), "{text:?} gave {error:?}");
        }
    }

    #[test]
    fn a_network_device_has_one_tap() {
        let config: NetSpec = "mac=02:00:00:00:00:01,tap=t0".parse().unwrap();
        assert_eq!((config.tap.as_str(), config.mac), ("t0", "02:00:00:00:00:01".parse().ok()));
        for (text, hint) in [
            ("", "write tap=NAME"),
            ("tap0", "write tap=NAME"),
            ("tap=", "1 to 15"),
            ("tap=0123456789abcdef", "1 to 15"),
            ("tap=tap%d", "percent"),
            ("tap=a,tap=b", "twice"),
            ("tap=a,mac=02", "six pairs"),
            ("mac=02:00:00:00:00:01", "name the tap"),
        ] {
            let error = text.parse::<NetSpec>().unwrap_err();
            assert!(error.contains(hint), "{text:?} gave {error:?}");
        }
    }
}
