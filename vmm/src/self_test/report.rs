//! The results, with what a bug report must say of the host.

use std::fmt;

use serde::Serialize;

use super::checks::Check;

#[derive(Serialize)]
pub struct Report {
    pub passed: bool,
    perfvisor: &'static str,
    processor: String,
    /// What the host itself runs under, if anything.
    hypervisor: Option<String>,
    host_kernel: String,
    guest_kernel: Option<String>,
    accelerators: Vec<Section>,
}

/// One accelerator's.
#[derive(Serialize)]
pub struct Section {
    name: String,
    /// Why this host lacks it.
    pub skipped: Option<String>,
    pub seconds: f64,
    pub checks: Vec<Check>,
    /// The end of the guest's console, after a failure.
    pub console: Option<Vec<String>>,
}

impl Section {
    pub fn new(name: &str) -> Self {
        Self { name: name.into(), skipped: None, seconds: 0.0, checks: Vec::new(), console: None }
    }

    pub fn has_passed(&self) -> bool {
        self.checks.iter().all(|check| check.passed)
    }
}

impl Report {
    pub fn new(guest_kernel: Option<&str>) -> Self {
        let cpu = raw_cpuid::CpuId::new();
        let brand = cpu.get_processor_brand_string();
        let brand = brand.as_ref().map_or("unknown", |brand| brand.as_str().trim());
        let model = cpu.get_feature_info().map(|it| {
            format!(
                " (family {}, model {}, stepping {})",
                it.family_id(),
                it.model_id(),
                it.stepping_id()
            )
        });
        Self {
            passed: true,
            perfvisor: env!("CARGO_PKG_VERSION"),
            processor: format!("{brand}{}", model.unwrap_or_default()),
            hypervisor: cpu.get_hypervisor_info().map(|it| format!("{:?}", it.identify())),
            host_kernel: rustix::system::uname().release().to_string_lossy().into_owned(),
            guest_kernel: guest_kernel.map(Into::into),
            accelerators: Vec::new(),
        }
    }

    pub fn add(&mut self, section: Section) {
        self.passed &= section.has_passed();
        self.accelerators.push(section);
    }
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(f, "Perfvisor {}", self.perfvisor)?;
        for (label, value) in [
            ("processor", &*self.processor),
            ("hypervisor", self.hypervisor.as_deref().unwrap_or("none")),
            ("host kernel", &self.host_kernel),
            ("guest kernel", self.guest_kernel.as_deref().unwrap_or("unknown")),
        ] {
            writeln!(f, "  {label:<24}{value}")?;
        }
        for Section { name, skipped, seconds, checks, console } in &self.accelerators {
            match skipped {
                Some(reason) => writeln!(f, "\n--accel {name} is not tested: {reason}")?,
                None => writeln!(f, "\n--accel {name}, in {seconds:.0} s")?,
            }
            for Check { name, passed, finding } in checks {
                writeln!(f, "  {:<6}{name:<18}{finding}", if *passed { "ok" } else { "FAIL" })?;
            }
            console.iter().flatten().try_for_each(|line| writeln!(f, "  | {line}"))?;
        }
        let checks = || self.accelerators.iter().flat_map(|section| &section.checks);
        match checks().filter(|check| !check.passed).count() {
            0 => writeln!(f, "\nAll {} checks passed.", checks().count()),
            failed => writeln!(f, "\n{failed} of {} checks FAILED.", checks().count()),
        }
    }
}
