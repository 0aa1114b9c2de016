//! Reads a worker's Python stacks, also while a thread holds the GIL.
//!
//! `faulthandler` writes them from a signal handler, without the GIL. That is sound only while no
//! thread runs Python. So the GIL is taken if it can be had, and if not, its holder is in native code.
#![allow(unsafe_code)]

use std::fs::File;
use std::io::{Read, Seek};
use std::os::fd::AsRawFd;
use std::sync::{Arc, mpsc};
use std::time::Duration;

use bytes::Bytes;
use byway_protocol::{Result, Threads, encode};
use byway_worker::{Feature, blocking};
use futures_util::future::BoxFuture;
use nix::sys::memfd::{MFdFlags, memfd_create};
use parking_lot::Mutex;
use pyo3::prelude::*;

use crate::errors::with_python;

const GIL_TIMEOUT: Duration = Duration::from_secs(1);

pub struct Stacks {
    /// Where `faulthandler` writes.
    file: Arc<Mutex<File>>,
    /// Has a clone in the thread that waits for the GIL, of which one is enough.
    waiter: Mutex<Arc<()>>,
}

impl Stacks {
    pub fn new() -> Result<Self> {
        let file =
            memfd_create(c"byway-stacks", MFdFlags::MFD_CLOEXEC).map_err(std::io::Error::from)?;
        let args = (signal(), file.as_raw_fd());
        with_python(|py| py.import("faulthandler")?.call_method1("register", args).map(drop))?;
        Ok(Self { file: Arc::new(Mutex::new(file.into())), waiter: Mutex::default() })
    }

    /// Blocks.
    fn read(&self) -> Result<Threads> {
        let (waiter, (sender, text)) = (self.waiter.lock(), mpsc::channel());
        if Arc::strong_count(&waiter) == 1 {
            let (file, waiting) = (self.file.clone(), waiter.clone());
            std::thread::Builder::new().name("byway-stacks".into()).spawn(move || {
                let text = Python::attach(|_| dump(&file));
                drop(waiting);
                let _ = sender.send(text);
            })?;
        } else {
            drop(sender);
        }
        let text = text.recv_timeout(GIL_TIMEOUT).ok();
        let is_gil_held = text.is_none();
        Ok(Threads { stacks: parse(&text.unwrap_or_else(|| dump(&self.file))?), is_gil_held })
    }
}

impl Feature for Stacks {
    fn query(self: Arc<Self>, _: Bytes) -> BoxFuture<'static, Result<Bytes>> {
        Box::pin(blocking(move || Ok(encode(&self.read()?))))
    }
}

/// Libraries take their real-time signals from either end of the range.
fn signal() -> libc::c_int {
    libc::SIGRTMIN() + 13
}

fn dump(file: &Mutex<File>) -> Result<String> {
    let (mut file, mut bytes) = (file.lock(), Vec::new());
    file.set_len(0)?;
    file.rewind()?;
    // SAFETY: the call touches no memory, and the handler has returned when it does.
    unsafe { libc::raise(signal()) };
    file.rewind()?;
    file.read_to_end(&mut bytes)?;
    Ok(String::from_utf8_lossy(&bytes).into())
}

/// Each thread is a paragraph: a heading, and then its frames, innermost first.
fn parse(text: &str) -> Vec<Vec<String>> {
    let frames = |thread: &str| {
        let lines = thread.lines().rev().filter_map(|line| line.strip_prefix("  "));
        Vec::from_iter(lines.filter(|line| !line.starts_with('<')).map(String::from))
    };
    // The main thread has left Python for good.
    let is_of_interest = |frames: &Vec<String>| {
        frames.last().is_some_and(|innermost| !innermost.contains("byway/__main__.py"))
    };
    text.split("\n\n").map(frames).filter(is_of_interest).collect()
}
