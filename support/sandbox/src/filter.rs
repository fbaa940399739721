//! Rules about system calls, and their compilation to BPF.

use std::collections::BTreeMap;
use std::io;

use seccompiler::{
    BackendError, BpfProgram, SeccompAction, SeccompCmpArgLen, SeccompCmpOp, SeccompCondition,
    SeccompFilter, SeccompRule, TargetArch,
};
use syscalls::Sysno;

use crate::{Action, Role};

/// A system call, and what must hold of its arguments. Several rules for a call are alternatives.
#[derive(Clone, Debug)]
pub struct Rule {
    pub call: Sysno,
    conditions: Vec<(u8, SeccompCmpArgLen, SeccompCmpOp, u64)>,
}

impl Rule {
    pub fn new(call: Sysno) -> Self {
        Self { call, conditions: Vec::new() }
    }

    /// An argument of type `int` has this value. The kernel ignores the register's upper half.
    pub fn with(self, argument: u8, value: i32) -> Self {
        self.with_bits(argument, !0, value)
    }

    /// The bits of an `int` that `mask` selects have this value.
    pub fn with_bits(self, argument: u8, mask: i32, value: i32) -> Self {
        self.int(argument, SeccompCmpOp::MaskedEq(mask.cast_unsigned().into()), value)
    }

    /// An `int` has any other value.
    pub fn without(self, argument: u8, value: i32) -> Self {
        self.int(argument, SeccompCmpOp::Ne, value)
    }

    /// A pointer is null.
    pub fn with_null(mut self, argument: u8) -> Self {
        self.conditions.push((argument, SeccompCmpArgLen::Qword, SeccompCmpOp::Eq, 0));
        self
    }

    fn int(mut self, argument: u8, operator: SeccompCmpOp, value: i32) -> Self {
        let value = value.cast_unsigned().into();
        self.conditions.push((argument, SeccompCmpArgLen::Dword, operator, value));
        self
    }

    fn compile(&self) -> Result<SeccompRule, BackendError> {
        let conditions = self.conditions.iter().cloned();
        let conditions = conditions.map(|(index, size, operator, value)| {
            SeccompCondition::new(index, size, operator, value)
        });
        SeccompRule::new(conditions.collect::<Result<_, _>>()?)
    }
}

/// Confines the calling thread.
///
/// A seccompiler filter has two outcomes and we need three, so there are two filters. The kernel
/// takes the sterner of their verdicts.
pub fn install(role: Role, action: Action) -> io::Result<()> {
    let forbidden = match action {
        Action::Stop => SeccompAction::Trap,
        Action::Log => SeccompAction::Log,
    };
    let refused = if action == Action::Stop { role.refused() } else { Vec::new() };
    if !refused.is_empty() {
        apply(&refused, SeccompAction::Errno(libc::ENOSYS as u32), SeccompAction::Allow)?;
    }
    apply(&[role.allowed(), role.refused()].concat(), SeccompAction::Allow, forbidden)
}

fn apply(rules: &[Rule], matched: SeccompAction, otherwise: SeccompAction) -> io::Result<()> {
    let program = compile(rules, matched, otherwise).map_err(io::Error::other)?;
    seccompiler::apply_filter(&program).map_err(|error| match error {
        seccompiler::Error::Prctl(error) | seccompiler::Error::Seccomp(error) => error,
        error => io::Error::other(error),
    })
}

fn compile(
    rules: &[Rule],
    matched: SeccompAction,
    otherwise: SeccompAction,
) -> Result<BpfProgram, BackendError> {
    let (plain, conditional): (Vec<_>, Vec<_>) =
        rules.iter().partition(|rule| rule.conditions.is_empty());
    let mut table = BTreeMap::<i64, Vec<SeccompRule>>::new();
    for rule in conditional {
        table.entry(rule.call.id().into()).or_default().push(rule.compile()?);
    }
    // An empty list matches any arguments.
    table.extend(plain.iter().map(|rule| (rule.call.id().into(), Vec::new())));
    SeccompFilter::new(table, otherwise, matched, TargetArch::x86_64)?.try_into()
}
