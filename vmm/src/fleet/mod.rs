//! Profiling from the host: joins the profiler to the vCPUs, to files and to the API.

mod discovery;
mod files;
mod metrics;
mod options;
mod routes;
mod sampling;
mod search;
mod vm_routes;

use std::sync::Arc;

use anyhow::{Context, Result};
use profile::{Profiler, Settings, Symbols};

use self::discovery::Entry;
use self::files::{Destination, ProfileFiles};
use self::metrics::Metrics;
pub use self::options::FleetOptions;
use self::routes::Routes;
use self::sampling::{Ram, SamplerObserver};
pub use self::vm_routes::CommandLink;
use self::vm_routes::VmRoutes;
use crate::api::{Listener, Server};
use crate::boot::{Guest, Kernel};
use crate::machine::Machine;

/// All that `--profile` and `--api` have set going.
pub struct Fleet {
    symbols: Arc<Symbols>,
    files: ProfileFiles,
    api: Option<(Server, Arc<Routes>)>,
    discovery: Option<Entry>,
}

impl Fleet {
    /// Checks every path and address that the options name, so that none fails after a long run.
    pub fn attach(
        machine: &mut Machine,
        options: &FleetOptions,
        kernel: Option<&Kernel>,
        link: Option<CommandLink>,
    ) -> Result<Option<Self>> {
        if options.profile.is_empty() && options.api.is_none() {
            return Ok(None);
        }
        options.check()?;
        let destinations = options.profile.iter().map(Destination::open).collect::<Result<_>>()?;
        let mut symbols = load_symbols(options, kernel)?;
        symbols.watch_searches(search::watcher(machine.timeout()));
        let symbols = Arc::new(symbols);
        let token_file = options.api_token_file.as_deref();
        let listener = options.api.as_ref().map(|at| Listener::bind(at, token_file)).transpose()?;

        let settings = Settings {
            hz: options.profile_hz,
            budget: options.profile_budget.map(|percent| percent / 100.0),
            labels: options.label.clone(),
        };
        let (memory, requester) = (Arc::new(Ram(machine.ram())), machine.exit_requester());
        let profiler =
            Profiler::start(memory, symbols.clone(), settings, move || requester.request_all())
                .context("cannot start the profiler's threads")?;
        machine.add_observer(|index| SamplerObserver(profiler.sampler(index as u32)));

        let files = ProfileFiles::start(destinations, &profiler)?;
        let mut fleet = Self { symbols, files, api: None, discovery: None };
        if let Some(listener) = listener {
            if let Some((folder, address)) = options.discovery_dir.as_ref().zip(listener.address())
            {
                fleet.discovery = Some(Entry::publish(folder, address, &options.label)?);
            }
            let metrics = Metrics::attach(machine, profiler.clone(), options.label.clone());
            let vm = VmRoutes::new(machine, options.paused, link);
            let routes = Arc::new(Routes::new(profiler, metrics, vm, fleet.discovery.is_some()));
            fleet.api = Some((listener.serve(routes.clone())?, routes));
        }
        Ok(Some(fleet))
    }

    /// Where to offer the host's files that the guest opens.
    pub fn symbols(&self) -> Arc<Symbols> {
        self.symbols.clone()
    }

    /// Once the guest has stopped: writes the files, and answers the requests that are recording.
    pub fn finish(self) -> Result<()> {
        drop(self.discovery);
        let written = self.files.finish();
        if let Some((_server, routes)) = self.api {
            routes.close();
        }
        written
    }
}

fn load_symbols(options: &FleetOptions, kernel: Option<&Kernel>) -> Result<Symbols> {
    let mut symbols = Symbols::default();
    for path in &options.symbols {
        symbols.add(path).with_context(|| format!("cannot use {path:?} for --symbols"))?;
    }
    if let Some(kernel) = kernel.filter(|kernel| Guest::of(kernel) != Guest::Linux) {
        symbols.set_standalone_guest("guest", kernel.bytes());
    }
    Ok(symbols)
}
