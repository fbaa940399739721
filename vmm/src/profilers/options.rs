//! The value of `--device`: a device's name, and what the host lets the guest do with it.

use std::str::FromStr;

use anyhow::Result;

use crate::machine::Machine;
use crate::spec::ProfilerSpec;

/// A device that `--device` can name.
#[derive(Debug)]
pub struct Kind {
    pub name: &'static str,
    /// What the host can forbid, as `NAME=off`.
    pub permissions: &'static [&'static str],
    pub plug_in: fn(&mut Machine, &DeviceConfig) -> Result<()>,
}

/// One `--device`.
#[derive(Clone, Debug)]
pub struct DeviceConfig {
    pub kind: &'static Kind,
    given: Vec<(&'static str, bool)>,
}

impl DeviceConfig {
    /// Whether the guest has `permission`, which must be one of the kind's. The default is yes.
    pub fn allows(&self, permission: &str) -> bool {
        assert!(self.kind.permissions.contains(&permission), "{permission} is no permission");
        !self.given.contains(&(permission, false))
    }

    pub fn spec(&self) -> ProfilerSpec {
        let denied = self.given.iter().filter(|(_, is_allowed)| !is_allowed);
        let denied = denied.map(|&(name, _)| name.into()).collect();
        ProfilerSpec { name: self.kind.name.into(), denied }
    }

    /// Looks up the names in `spec`, which may come from a snapshot.
    pub fn from_spec(spec: &ProfilerSpec) -> Result<Self, String> {
        let mut config = Self::named(&spec.name)?;
        spec.denied.iter().try_for_each(|name| config.add_option(&format!("{name}=off")))?;
        Ok(config)
    }

    fn named(name: &str) -> Result<Self, String> {
        let Some(kind) = super::KINDS.iter().find(|kind| kind.name == name) else {
            let names: Vec<_> = super::KINDS.iter().map(|kind| kind.name).collect();
            return Err(format!("{name:?} is no device; the devices are {}", names.join(", ")));
        };
        Ok(Self { kind, given: Vec::new() })
    }

    fn add_option(&mut self, option: &str) -> Result<(), String> {
        let Kind { name: device, permissions, .. } = self.kind;
        let (name, value) = option.split_once('=').unwrap_or((option, ""));
        let Some(&name) = permissions.iter().find(|&&known| known == name) else {
            return Err(format!(
                "{device} has no option {name:?}; it has {}",
                permissions.join(", ")
            ));
        };
        if self.given.iter().any(|&(earlier, _)| earlier == name) {
            return Err(format!("{name} is given twice; keep one"));
        }
        match value {
            "on" | "off" => self.given.push((name, value == "on")),
            _ => return Err(format!("write {name}=on or {name}=off")),
        }
        Ok(())
    }
}

impl FromStr for DeviceConfig {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let mut words = text.split(',');
        let mut config = Self::named(words.next().unwrap_or_default())?;
        words.try_for_each(|option| config.add_option(option))?;
        Ok(config)
    }
}

/// The help for `--device`.
pub fn help() -> String {
    let usage = |kind: &Kind| {
        let options = kind.permissions.iter().map(|name| format!("[,{name}=off]"));
        kind.name.to_owned() + &options.collect::<String>()
    };
    let usages: Vec<_> = super::KINDS.iter().map(usage).collect();
    format!("Add a profiler device; may be repeated: {}", usages.join(", "))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_permission_is_on_unless_it_is_turned_off() {
        for (text, is_allowed) in
            [("perfmon", true), ("perfmon,attributes=on", true), ("perfmon,attributes=off", false)]
        {
            assert_eq!(text.parse::<DeviceConfig>().unwrap().allows("attributes"), is_allowed);
        }
    }

    #[test]
    fn a_mistake_is_named() {
        for (text, hint) in [
            ("", "the devices are"),
            ("perf", "perfmon"),
            ("perfmon,", "it has attributes"),
            ("perfmon,basic=on", "it has attributes"),
            ("perfmon,attributes", "attributes=on or"),
            ("perfmon,attributes=no", "attributes=on or"),
            ("perfmon,attributes=on,attributes=off", "twice"),
        ] {
            let error = text.parse::<DeviceConfig>().unwrap_err();
            assert!(error.contains(hint), "{text:?} gave {error:?}");
        }
    }
}
