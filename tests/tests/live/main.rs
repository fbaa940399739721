//! A guest that is reached while it runs: `--publish`, `--forward` and `ctl exec`.

mod exec;
mod ports;
mod site;
