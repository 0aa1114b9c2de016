//! The settings that glibc takes only from the environment with which a process starts.

use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::Command;

use anyhow::{Context, Result};

/// XLA's large buffers are several times cheaper to touch for the first time in huge pages.
const HUGE_PAGES: &str = "glibc.malloc.hugetlb=1";

/// On AMD processors `rep movsb` is several times slower between addresses that are not aligned
/// alike, as those of a TLS record are. glibc 2.40 avoids it there by itself.
const NO_REP_MOVSB: &str = "glibc.cpu.x86_rep_movsb_threshold=0x7fffffff";

/// Set in a process that has them.
const MARK: &str = "BYWAY_HAS_TUNABLES";

pub fn apply(command: &mut Command) -> &mut Command {
    let own = std::env::var("GLIBC_TUNABLES").ok();
    // The last setting of each name holds.
    let all = [Some(HUGE_PAGES), is_amd().then_some(NO_REP_MOVSB), own.as_deref()];
    command
        .env("GLIBC_TUNABLES", Vec::from_iter(all.into_iter().flatten()).join(":"))
        .env(MARK, "1")
}

/// Executes this process's command again with them, unless it has them.
pub fn adopt(python: &Path) -> Result<()> {
    if std::env::var_os(MARK).is_some() {
        return Ok(());
    }
    let error = apply(Command::new(python).args(std::env::args_os().skip(1))).exec();
    Err(error).with_context(|| format!("cannot execute {}", python.display()))
}

/// No other maker's processors have this extension.
fn is_amd() -> bool {
    #[cfg(target_arch = "x86_64")]
    return is_x86_feature_detected!("sse4a");
    #[cfg(not(target_arch = "x86_64"))]
    false
}
