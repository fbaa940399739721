//! The API's routes, and the handlers of those for profiles and metrics.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread;
use std::time::{Duration, Instant};

use profile::{PerfContents, Profiler, SampleLabels, Series};

use super::metrics::Metrics;
use super::vm_routes::VmRoutes;
use crate::api::{Access, Permit, Quota, Request, Response, Route, Service, StatusCode, paths};

/// As in Go's `net/http/pprof`.
const DEFAULT_SECONDS: u64 = 30;
const MOST_SECONDS: u64 = 300;
const MOST_RECORDINGS: usize = 4;
/// How often a recording request looks whether it is still wanted.
const POLL_INTERVAL: Duration = Duration::from_millis(100);
/// How long the end of the run waits for profiles to be sent.
const FAREWELL: Duration = Duration::from_secs(5);
const BINARY: &str = "application/octet-stream";

pub struct Routes {
    profiler: Profiler,
    metrics: Metrics,
    vm: VmRoutes,
    series: Series,
    /// Whether scrapers get the user's labels from a discovery entry.
    is_discovered: bool,
    recordings: Arc<Quota>,
    is_closing: AtomicBool,
}

impl Service for Routes {
    const ROUTES: &'static [Route<Self>] = &[
        Route::get("/healthz", Access::Public, |_, _| Ok(Response::text(StatusCode::OK, "ok"))),
        Route::get("/metrics", Access::Read, Self::metrics),
        Route::get("/debug/pprof/profile", Access::Profile, Self::stacks),
        Route::get("/debug/lbr/profile", Access::Profile, Self::branches),
        Route::get("/debug/perf/profile", Access::Profile, Self::stacks_for_perf),
        // pprof asks here about unnamed addresses, and gives up the profile if there is no answer.
        Route::post("/debug/pprof/symbol", Access::Profile, |_, _| {
            Ok(Response::text(StatusCode::OK, "num_symbols: 0"))
        }),
        Route::post(paths::PAUSE, Access::Control, |it, request| it.vm.pause(request)),
        Route::post(paths::RESUME, Access::Control, |it, request| it.vm.resume(request)),
        Route::post(paths::EXEC, Access::Control, |it, request| it.vm.exec(request)),
        Route::post(paths::SNAPSHOT, Access::Control, |it, request| it.vm.snapshot(request)),
    ];
}

impl Routes {
    pub fn new(profiler: Profiler, metrics: Metrics, vm: VmRoutes, is_discovered: bool) -> Self {
        Self {
            profiler,
            metrics,
            vm,
            series: Series::default(),
            is_discovered,
            recordings: Quota::new(MOST_RECORDINGS),
            is_closing: false.into(),
        }
    }

    /// Has each request that is recording send what it has so far.
    pub fn close(&self) {
        self.is_closing.store(true, Ordering::SeqCst);
        let deadline = Instant::now() + FAREWELL;
        while self.recordings.is_in_use() && Instant::now() < deadline {
            thread::sleep(POLL_INTERVAL / 10);
        }
    }

    fn metrics(&self, _: &Request) -> Result<Response, Response> {
        Ok(Response::bytes(
            "text/plain; version=0.0.4; charset=utf-8",
            self.metrics.render().into(),
        ))
    }

    fn stacks(&self, request: &Request) -> Result<Response, Response> {
        let labels = match request.query("labels") {
            None => SampleLabels::Bounded { series: &self.series, with_tags: !self.is_discovered },
            Some("all") => SampleLabels::All,
            Some(_) => {
                return Err(Response::text(StatusCode::BAD_REQUEST, "labels can only be all"));
            }
        };
        let (duration, permit) = self.admit(request)?;
        let (recording, mut body) = (self.profiler.record_stacks(), Vec::new());
        self.wait(request, duration)?;
        recording.finish().write_pprof(labels, &mut body).map_err(failure)?;
        Ok(Response::bytes(BINARY, body).holding(permit))
    }

    fn branches(&self, request: &Request) -> Result<Response, Response> {
        self.perf_data(request, PerfContents::Branches)
    }

    fn stacks_for_perf(&self, request: &Request) -> Result<Response, Response> {
        self.perf_data(request, PerfContents::Stacks)
    }

    fn perf_data(&self, request: &Request, contents: PerfContents) -> Result<Response, Response> {
        let (duration, permit) = self.admit(request)?;
        let recording =
            self.profiler.record_for_perf(contents, tempfile::tempfile().map_err(failure)?);
        self.wait(request, duration)?;
        let profile = recording.finish().map_err(failure)?;
        Ok(Response::stream(BINARY, profile.size(), move |out| profile.write(out)).holding(permit))
    }

    fn admit(&self, request: &Request) -> Result<(Duration, Permit), Response> {
        let seconds = request.query("seconds").map_or(Ok(DEFAULT_SECONDS), str::parse);
        let seconds = seconds.ok().filter(|seconds| (1..=MOST_SECONDS).contains(seconds));
        let seconds = seconds.ok_or_else(|| {
            let reason = format!("seconds must be a whole number from 1 to {MOST_SECONDS}");
            Response::text(StatusCode::BAD_REQUEST, &reason)
        })?;
        let permit = self.recordings.take().ok_or_else(|| {
            let reason = format!("{MOST_RECORDINGS} profiles are being taken; ask again later");
            Response::text(StatusCode::TOO_MANY_REQUESTS, &reason)
        })?;
        Ok((Duration::from_secs(seconds), permit))
    }

    fn wait(&self, request: &Request, duration: Duration) -> Result<(), Response> {
        let end = Instant::now() + duration;
        while let Some(left) = end.checked_duration_since(Instant::now())
            && !self.is_closing.load(Ordering::SeqCst)
        {
            if request.is_abandoned_within(left.min(POLL_INTERVAL)) {
                let reason = "the client closed its end before the profile was done";
                return Err(Response::text(StatusCode::REQUEST_TIMEOUT, reason));
            }
        }
        Ok(())
    }
}

fn failure(error: std::io::Error) -> Response {
    let reason = format!("cannot keep the profile: {error}; check the room in Perfvisor's TMPDIR");
    Response::text(StatusCode::INTERNAL_SERVER_ERROR, &reason)
}
