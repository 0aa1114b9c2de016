//! `byway checkpoint verify`: reads checkpoints and says what is damaged or has no checksums.

use std::io::{ErrorKind, Write};

use anyhow::{Context, Result, ensure};
use byway_checkpoint::{Finding, Verdict};
use clap::Subcommand;

#[derive(Debug, Subcommand)]
pub enum Command {
    /// Read every array and compare it with its checksums; exits with 1 if anything is damaged
    Verify {
        /// A checkpoint, a folder of them or a safetensors model; may be an s3:// or gs:// URL
        #[arg(value_name = "PATH")]
        path: String,
    },
}

pub fn main(Command::Verify { path }: Command) -> Result<i32> {
    crate::process::raise_file_limit();
    let findings =
        byway_checkpoint::verify(&path).with_context(|| format!("cannot read {path}"))?;
    let count = |is_array: bool, is_wanted: fn(&Verdict) -> bool| {
        findings.iter().filter(|f| f.is_array == is_array && is_wanted(&f.verdict)).count()
    };
    let is_damaged = |verdict: &Verdict| matches!(verdict, Verdict::Damaged(_));
    let (arrays, damaged, files) =
        (count(true, |_| true), count(true, is_damaged), count(false, is_damaged));
    let mut text: String = findings.iter().filter_map(|finding| line(&path, finding)).collect();
    let is_found = findings.iter().any(|f| f.is_array || !matches!(f.verdict, Verdict::Skipped(_)));
    if is_found {
        let intact = count(true, |verdict| matches!(verdict, Verdict::Intact));
        let unchecked = arrays - intact - damaged;
        text += &format!("arrays: {intact} intact, {unchecked} unchecked, {damaged} damaged");
        text += &if files > 0 { format!("; other files: {files} damaged\n") } else { "\n".into() };
    }
    match std::io::stdout().write_all(text.as_bytes()) {
        Err(error) if error.kind() == ErrorKind::BrokenPipe => {}
        written => written?,
    }
    ensure!(is_found, "there is no finished checkpoint in {path}");
    Ok((damaged + files > 0).into())
}

fn line(location: &str, Finding { path, verdict, .. }: &Finding) -> Option<String> {
    let path = Some(path.trim_end_matches('/')).filter(|path| !path.is_empty()).unwrap_or(location);
    let line = match verdict {
        Verdict::Intact => return None,
        Verdict::NoChecksums => format!("no checksums: {path}"),
        Verdict::Skipped(why) => format!("skipped: {path}: {why}"),
        Verdict::Damaged(error) => format!("DAMAGED: {path}: {error}"),
    };
    // A name comes from a file, and must not steer the terminal.
    Some(line.replace(char::is_control, "?") + "\n")
}
