//! Copies between a CUDA device and the host, for a saver whose operands are on the device.

#![allow(unsafe_code)]

use std::ffi::{c_int, c_void};
use std::sync::OnceLock;

use super::frame::Outcome;

type Transfer = unsafe extern "C" fn(*mut c_void, *const c_void, usize, *mut c_void) -> c_int;
type Wait = unsafe extern "C" fn(*mut c_void) -> c_int;

static DRIVER: OnceLock<(Transfer, Transfer, Wait)> = OnceLock::new();

/// Names the CUDA driver's `cuMemcpyDtoHAsync`, `cuMemcpyHtoDAsync` and `cuStreamSynchronize`.
///
/// # Safety
///
/// These must be the addresses of those functions, and stay so.
pub unsafe fn use_driver(to_host: usize, to_device: usize, wait: usize) {
    use std::mem::transmute;
    // SAFETY: the caller promises it. A device's address has the size of a pointer.
    DRIVER.get_or_init(|| unsafe {
        let transfer = transmute::<usize, Transfer>;
        (transfer(to_host), transfer(to_device), transmute::<usize, Wait>(wait))
    });
}

/// The stream on which XLA runs the program.
#[derive(Clone, Copy)]
pub struct Stream(pub *mut c_void);

impl Stream {
    /// A copy of device memory, once the work before it has ended.
    ///
    /// # Safety
    ///
    /// `from` must be `bytes` of the stream's device.
    pub unsafe fn download(self, from: *const c_void, bytes: usize) -> Outcome<Vec<u64>> {
        let (to_host, ..) = driver()?;
        let mut copy = vec![0; bytes.div_ceil(size_of::<u64>())];
        // SAFETY: `copy` has room, and lives until the stream has done with it.
        self.finish(unsafe { to_host(copy.as_mut_ptr().cast(), from, bytes, self.0) })?;
        Ok(copy)
    }

    /// # Safety
    ///
    /// `to` must be room for `values` on the stream's device.
    pub unsafe fn upload<T>(self, to: *mut c_void, values: &[T]) -> Outcome<()> {
        let (_, to_device, _) = driver()?;
        // SAFETY: the caller promises the room, and `values` live until the stream has done.
        self.finish(unsafe { to_device(to, values.as_ptr().cast(), size_of_val(values), self.0) })
    }

    fn finish(self, code: c_int) -> Outcome<()> {
        // SAFETY: the stream lives while its program runs.
        let codes = (code, unsafe { driver()?.2(self.0) });
        if codes == (0, 0) { Ok(()) } else { Err("CUDA could not copy it") }
    }
}

fn driver() -> Outcome<(Transfer, Transfer, Wait)> {
    DRIVER.get().copied().ok_or("the CUDA driver has not been loaded")
}
