//! The `byway` command: its arguments, the processes that it starts and watches, and its output.

pub mod attached;
pub mod client_environment;
mod commands;
mod flags;
mod host;
mod process;
mod supervise;
mod tunables;

use std::ffi::OsString;

use tracing_subscriber::EnvFilter;

pub use flags::share::Share;
pub use host::Host;

/// Runs the command and gives its exit code. `args` starts with the command's own name.
pub fn main(args: Vec<OsString>, host: &dyn Host) -> i32 {
    start_logging();
    commands::run(&args, host).unwrap_or_else(|error| {
        process::say(format_args!("byway: {error:#}"));
        1
    })
}

/// Warnings go to stderr. `BYWAY_LOG` takes a filter, and `BYWAY_LOG_FORMAT=json` a format.
fn start_logging() {
    let filter = EnvFilter::try_from_env("BYWAY_LOG").unwrap_or_else(|_| EnvFilter::new("warn"));
    let logs = tracing_subscriber::fmt().with_env_filter(filter).with_writer(std::io::stderr);
    let _ = match std::env::var("BYWAY_LOG_FORMAT").as_deref() {
        Ok("json") => logs.json().try_init(),
        _ => logs.try_init(),
    };
}
