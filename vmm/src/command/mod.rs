//! `-- COMMAND`: boots Linux with the host's files, and runs a host program in it.

pub mod connector;
mod console;
pub mod exec;
pub mod fetch;
mod headers;
mod initramfs;
mod job;
mod kept;
pub mod kernel;
mod modules;
mod names;
mod notices;
mod perf_hint;
mod ports;
mod record;
mod session;
mod streams;
mod view;

use std::ffi::OsString;
use std::path::PathBuf;
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use clap::Args;
use devices::virtio::Port;
use devices::virtio::fs::{FileSystem, Limits};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

pub use self::record::RecordOptions;

use self::console::Transcript;
use self::kept::{Kept, Place};
use self::names::Names;
use self::notices::Notices;
use self::ports::PortOptions;
use self::session::{Attachments, Session};
use self::view::View;
use crate::boot::{Boot, Format, Kernel, Payload};
use crate::config::{GuestOptions, MachineConfig};
use crate::diagnostics;
use crate::ending::Ending;
use crate::instance::Instance;
use crate::machine::Console;
use crate::peripherals::add_virtio;
use crate::spec::MachineSpec;

/// The kernel's tests of its own ciphers are a large part of a short boot.
const SKIP_SELF_TESTS: &str = "cryptomgr.notests";
/// A page fault costs tens of times what it does natively. This makes them fewer and cheaper.
const FEWER_FAULTS: &str = "thp_anon=64K,256K,2M:always init_on_alloc=0";
/// The guest is one user's, so perf is open to a command that drops root. PAPI looks at this too.
const OPEN_PERF: &str = "sysctl.kernel.perf_event_paranoid=-1";
/// vCPUs that run at once each translate for themselves, so a boot is quickest on one.
/// Linux would then rewrite its locks twice, and all of it would have to be translated again.
const BOOT_ON_ONE_CPU: &str = "maxcpus=1 noreplace-smp";
const MAX_SERVER_DESCRIPTORS: u64 = 65_536;
/// What the rest of the process may need, beside those of the vCPUs, the shares and the ports.
const RESERVED_DESCRIPTORS: u64 = 128;
const MIN_SERVER_DESCRIPTORS: u64 = 32;
/// Linux needs more than this to remember a file, so only a hostile guest meets the limit.
const GUEST_BYTES_PER_NODE: u64 = 512;

/// The command, and what it sees of the host.
#[derive(Debug, Args)]
pub struct CommandOptions {
    /// Let COMMAND write to DIR too, or with :ro only read it; may be repeated
    #[arg(long, value_name = "DIR[:ro]", requires = "command")]
    share: Vec<OsString>,

    /// Where the kernel's modules are [default: the lib/modules that goes with its boot folder]
    #[arg(long, value_name = "DIR", requires = "command")]
    modules: Option<PathBuf>,

    #[command(flatten)]
    ports: PortOptions,

    /// Present under `perfvisor record`.
    #[arg(skip)]
    pub record: Option<RecordOptions>,

    /// A host program to run in the guest, which can read the host's public files and write to the
    /// current directory
    #[arg(last = true, conflicts_with = "initrd")]
    command: Vec<OsString>,
}

impl CommandOptions {
    pub fn is_given(&self) -> bool {
        !self.command.is_empty()
    }
}

/// Boots the guest and runs the command to its end.
pub fn run(
    config: &MachineConfig,
    guest: &GuestOptions,
    options: &CommandOptions,
) -> Result<Ending> {
    let given = guest.cmdline.as_deref().unwrap_or_default();
    let starts_cpus_late = !config.names_cpus() && !given.contains("maxcpus=");
    let config = &config.clone().sized_to_host();
    let destination = options.record.as_ref().map(|record| record.prepare(config)).transpose()?;
    let kept = Kept::new()?;
    let view = View::plan(&options.share, &kept)?;
    let mut job = job::plan(&options.command, &view);
    job.late_cpus = if starts_cpus_late { config.spec().cpus - 1 } else { 0 };
    job.forwarded_ports = options.ports.forwarded_ports();
    let stdio = streams::choose_carriers(&mut job)?;
    let limits = server_limits(&config.spec(), 2 * job.mounts.len() + options.ports.descriptors())?;
    let ports = options.ports.open()?;
    let kernel_path = match guest.kernel.clone().map_or_else(kernel::find_default, Ok) {
        Err(_) if options.record.is_some() => {
            fetch::fetch_kernel(None).context("there is no kernel to run the program on")?
        }
        found => found?,
    };
    log::info!("the kernel is {}", kernel_path.display());
    let kernel = Kernel::read(&kernel_path)?;
    ensure!(
        matches!(kernel.format(), Format::BzImage | Format::Vmlinux),
        "{} is a Multiboot image, and a COMMAND needs Linux; name another --kernel",
        kernel_path.display()
    );
    let release = kernel.release();
    let drivers = config.peripherals.drivers();
    let mut modules = modules::collect(&kernel_path, release, options.modules.as_deref(), drivers)?;
    if !config.devices.is_empty() {
        modules.push(modules::driver(&kernel_path, release, options.modules.as_deref())?);
    }
    // With no device, vprof can still say which one to add.
    let has_vprof = !config.devices.is_empty() || options.command[0] == "vprof";
    if has_vprof {
        job::put_tools_on_path(&mut job.environment);
    }
    let initramfs = initramfs::build(&modules, has_vprof).context("cannot pack the initramfs")?;

    // Each byte on the console costs the guest several port accesses.
    let quiet = guest.console.is_none().then_some("quiet");
    let repeats =
        options.record.as_ref().is_some_and(|record| record.exact).then_some("norandmaps");
    let one_cpu = (job.late_cpus != 0).then_some(BOOT_ON_ONE_CPU);
    let cmdline = [
        Some(SKIP_SELF_TESTS),
        Some(FEWER_FAULTS),
        Some(OPEN_PERF),
        quiet,
        repeats,
        one_cpu,
        guest.cmdline.as_deref(),
    ];
    let cmdline = cmdline.into_iter().flatten().collect::<Vec<_>>().join(" ");
    let initrd = Some(Payload { name: "the initramfs".into(), bytes: initramfs.into() });
    let mut attachments = Attachments { ports, ..Attachments::default() };
    let link = Some(attachments.offered_link.clone());
    let mut instance = Instance::boot(config, Boot { kernel, initrd, cmdline }, link)?;
    job.host_flaws = instance.machine.unknown_flaws();
    let recording = destination.as_ref().map(|to| to.begin(&mut job, &instance.machine, &modules));
    let recording = recording.transpose()?;
    attachments.recorder = recording.as_ref().map(record::Recording::recorder);
    instance.has_files_to_write = true;

    let (port, socket) = Port::new().context("cannot create a socket pair")?;
    add_virtio(&mut instance.machine, port)?;
    let files = FileSystem::new(link::FILE_SYSTEM_TAG, view.exports, limits);
    let files = files.context("cannot create a timer")?;
    let mut files = files.with_stdio(stdio).with_cpus(config.spec().cpus);
    let notices = Notices::default();
    files.on_event(notices.listener(instance.machine.stopper()));
    if let Some(symbols) = instance.symbols() {
        // The guest's /tmp is either kept aside, or the host's own.
        let tmp = kept.open(Place::Tmp).or_else(|| std::fs::File::open("/tmp").ok());
        tmp.into_iter().for_each(|tmp| symbols.set_perf_map_folder(tmp.into()));
        files.on_open(move |file| symbols.note_opened(file));
    }
    add_virtio(&mut instance.machine, files)?;
    let create = |path| crate::host::console::create_file(path, [&kernel_path]);
    let transcript = Transcript::default();
    let output = Box::new(transcript.writer(guest.console.as_deref().map(create).transpose()?));

    let stopper = instance.machine.stopper();
    let stop = Arc::new(move |ending| stopper.stop(ending));
    let session = Session::start(socket.into(), job, attachments, stop)?;
    instance.machine.offer_signals(session.signal_handler());
    let ending = instance.run(Console { output, reads_stdin: false });
    session.finish();
    notices.report();
    kept.advice().into_iter().for_each(diagnostics::report);
    let names = Names { jit_maps: kept.jit_maps(), ..Names::default() };
    match recording {
        Some(recording) => recording.finish(names)?,
        None if names.jit_maps.is_some() => {
            diagnostics::report(format_args!("to name JIT code: {}", names.report_command(None)));
        }
        None => {}
    }
    if matches!(ending, Ok(Ending::Status(1..))) {
        perf_hint::hint(&options.command, &config.vpmu.model)
            .into_iter()
            .for_each(diagnostics::report);
    }
    Ok(transcript.explain(ending?))
}

/// Raises our limit on descriptors as far as is of use, and gives the file server most of them.
fn server_limits(machine: &MachineSpec, others: usize) -> Result<Limits> {
    let reserved = RESERVED_DESCRIPTORS + u64::from(machine.cpus) + others as u64;
    let Rlimit { maximum, .. } = getrlimit(Resource::Nofile);
    let allowed = maximum.unwrap_or(u64::MAX).min(MAX_SERVER_DESCRIPTORS + reserved);
    let needed = reserved + MIN_SERVER_DESCRIPTORS;
    ensure!(allowed >= needed, "a COMMAND needs {needed} file descriptors; raise `ulimit -n`");
    setrlimit(Resource::Nofile, Rlimit { current: Some(allowed), maximum })
        .context("cannot raise the limit on file descriptors")?;
    Ok(Limits {
        descriptors: (allowed - reserved) as usize,
        nodes: (machine.memory.bytes() / GUEST_BYTES_PER_NODE) as usize,
    })
}
