//! The answers of another host and its KVM, which a test gives the stand-in or the engine.

use cpuid::{CpuidTable, Identity, SpeculationControls};

use super::flaws::{Defences, HostCpu};

/// Words that are each a register as `--cpuid` takes it, an MSR as `NUMBER=VALUE` in hexadecimal,
/// or the file in sysfs of a flaw that the host has. A later word overrides an earlier one.
pub struct Answers(String);

impl Answers {
    pub fn from_environment() -> Option<Self> {
        std::env::var("PERFVISOR_TEST_KVM_ANSWERS").ok().map(Self)
    }

    pub fn is_amd(&self) -> bool {
        self.table().is_amd()
    }

    pub fn defences(&self, may_show_host: bool) -> Defences {
        let table = self.table();
        let listed = Defences {
            controls: SpeculationControls::shown_by(&table),
            capabilities: self.msr("10a="),
            host: self.host().filter(|_| may_show_host),
        };
        Defences::under_kvm(listed, table.is_amd(), &|flaw| self.report(flaw))
    }

    pub fn defences_without_kvm(&self, may_show_host: bool) -> Defences {
        Defences::without_kvm(self.host().filter(|_| may_show_host), &|flaw| self.report(flaw))
    }

    fn host(&self) -> Option<HostCpu> {
        let table = self.table();
        let identity =
            Identity::reported_by(|leaf, subleaf| table.get(leaf, subleaf).unwrap_or_default());
        identity.map(|identity| HostCpu { identity, microcode: self.msr("8b=") })
    }

    fn report(&self, flaw: &str) -> String {
        let has_it = self.0.split_whitespace().any(|word| word == flaw);
        if has_it { "Vulnerable" } else { "Not affected" }.into()
    }

    fn table(&self) -> CpuidTable {
        let mut table = CpuidTable::default();
        for word in self.0.split_whitespace().filter(|word| word.contains(':')) {
            table.apply(word.parse().expect("a register"));
        }
        table
    }

    fn msr(&self, prefix: &str) -> u64 {
        let value = self.0.split_whitespace().rev().find_map(|word| word.strip_prefix(prefix));
        value.map_or(0, |value| u64::from_str_radix(value, 16).expect("a number"))
    }
}
