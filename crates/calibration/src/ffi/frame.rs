//! A safe view of a call frame of XLA's foreign function interface.
//!
//! The structs are the leading fields of those in jaxlib's `include/xla/ffi/api/c_api.h`. XLA keeps
//! all that a frame points to alive and in place until the handler returns.

#![allow(unsafe_code)]

#[cfg(test)]
mod tests;

use std::ffi::{CString, c_char, c_int, c_void};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::ptr::null_mut;

use super::Operation;
use super::staging::Stream;
use crate::count::Keys;
use crate::{Bf16, F16};

/// The oldest version of the interface that has all we use.
const VERSION: (c_int, c_int) = (0, 1);

const METADATA_EXTENSION: c_int = 1;
const SCALAR_ATTRIBUTE: c_int = 3;
const STRING_ATTRIBUTE: c_int = 4;
const INVALID_ARGUMENT: c_int = 3;
const S64: c_int = 5;

/// The error says what is wrong with the call.
pub type Outcome<T> = Result<T, &'static str>;

/// One call.
pub struct Frame<'a> {
    call: &'a CallFrame,
    /// If its buffers are on a device: that device's stream, and a copy of each operand.
    staged: Option<(Stream, &'a [Vec<u64>])>,
}

/// A type that XLA's buffers of one dtype hold.
///
/// # Safety
///
/// It must be `PARTS` elements of `DTYPE`, aligned like them, and valid for any bits.
pub unsafe trait Plain: Copy {
    const DTYPE: c_int;
    const PARTS: usize = 1;
}

// SAFETY: this is S32.
unsafe impl Plain for i32 {
    const DTYPE: c_int = 4;
}

// SAFETY: it is `repr(C)`, with two `i32`s.
unsafe impl Plain for Keys {
    const DTYPE: c_int = i32::DTYPE;
    const PARTS: usize = 2;
}

// SAFETY: it is a transparent `u16`.
unsafe impl Plain for F16 {
    const DTYPE: c_int = 10;
}

// SAFETY: this is F32.
unsafe impl Plain for f32 {
    const DTYPE: c_int = 11;
}

// SAFETY: it is a transparent `u16`.
unsafe impl Plain for Bf16 {
    const DTYPE: c_int = 16;
}

/// Runs an operation, or answers XLA's question about the handler's version. With `STAGED` the
/// buffers are in a CUDA device's memory.
///
/// # Safety
///
/// `frame` must be a call frame that XLA has made.
pub unsafe extern "C" fn handler<O: Operation, const STAGED: bool>(
    frame: *mut c_void,
) -> *mut c_void {
    // SAFETY: the caller promises it.
    let frame = unsafe { &*frame.cast::<CallFrame>() };
    let extension = frame.header.extension;
    // SAFETY: every extension begins with its size and kind, and this kind points to metadata that
    // the handler is to fill in.
    unsafe {
        if !extension.is_null() && (*extension).kind == METADATA_EXTENSION {
            let metadata = (*extension).metadata;
            ((*metadata).version.major, (*metadata).version.minor) = VERSION;
            (*metadata).traits = 0;
            return null_mut();
        }
    }
    let run = || {
        let copies = STAGED.then(|| frame.download()).transpose()?;
        let staged = copies.as_ref().map(|(stream, copies)| (*stream, &copies[..]));
        O::run(&mut Frame { call: frame, staged })
    };
    let outcome = catch_unwind(AssertUnwindSafe(run));
    let Err(cause) = outcome.unwrap_or(Err("it met a bug in byway")) else { return null_mut() };
    let message = CString::new(format!("cannot observe a tensor: {cause}")).unwrap_or_default();
    let header = Header { size: size_of::<NewError>(), extension: null_mut() };
    let mut error = NewError { header, message: message.as_ptr(), code: INVALID_ARGUMENT };
    // SAFETY: a frame that runs an operation has the API, which copies the message.
    unsafe { ((*frame.api).create_error)(&mut error) }
}

impl<'a> Frame<'a> {
    pub fn operand<T: Plain>(&self, position: usize) -> Outcome<&'a [T]> {
        let buffer = self.call.operands.buffer(position)?;
        let data = self.staged.map_or(buffer.data.cast_const().cast(), |(_, copies)| {
            copies[position].as_ptr().cast()
        });
        // SAFETY: the buffer holds this many `T`s, and nothing writes to an operand during a call.
        Ok(unsafe { slice(data, buffer.length::<T>()?) })
    }

    pub fn scalar(&self, position: usize) -> Outcome<i32> {
        self.operand(position)?.first().copied().ok_or("an operand is empty")
    }

    pub fn shape(&self, position: usize) -> Outcome<Vec<usize>> {
        Ok(self.call.operands.buffer(position)?.shape().collect())
    }

    pub fn set_result<T: Plain>(&mut self, values: &[T]) -> Outcome<()> {
        let buffer = self.call.results.buffer(0)?;
        if buffer.length::<T>()? != values.len() || values.is_empty() {
            return Err("its result has the wrong size");
        }
        if let Some((stream, _)) = self.staged {
            // SAFETY: as below, on the device.
            return unsafe { stream.upload(buffer.data, values) };
        }
        // SAFETY: the result has room for exactly these, and is the handler's to write.
        unsafe { buffer.data.cast::<T>().copy_from(values.as_ptr(), values.len()) };
        Ok(())
    }

    pub fn integer(&self, name: &str) -> Outcome<i64> {
        // SAFETY: an attribute of this kind is a `Scalar`.
        let scalar = unsafe { &*self.attribute(name, SCALAR_ATTRIBUTE)?.cast::<Scalar>() };
        if scalar.dtype != S64 {
            return Err("an attribute has the wrong type");
        }
        // SAFETY: the value has the scalar's dtype.
        Ok(unsafe { scalar.value.cast::<i64>().read_unaligned() })
    }

    pub fn text(&self, name: &str) -> Outcome<&'a str> {
        // SAFETY: an attribute of this kind is a `Span`.
        let span = unsafe { &*self.attribute(name, STRING_ATTRIBUTE)?.cast::<Span>() };
        str::from_utf8(span.bytes()).map_err(|_| "its name is not UTF-8")
    }

    /// The launch id that the program was started with, if it was given one.
    pub fn run_id(&self) -> Outcome<i64> {
        let header = Header { size: size_of::<GetRunId>(), extension: null_mut() };
        let mut get = GetRunId { header, context: self.call.context, run_id: 0 };
        // SAFETY: a frame that runs an operation has the API.
        let error = unsafe { ((*self.call.api).get_run_id)(&mut get) };
        self.call.succeeded(error).then_some(get.run_id).ok_or("XLA does not name its launch")
    }

    fn attribute(&self, name: &str, kind: c_int) -> Outcome<*const c_void> {
        let Attributes { count, kinds, names, values, .. } = self.call.attributes;
        // SAFETY: each of the three arrays has `count` elements.
        let found = (0..count as usize).find_map(|n| unsafe {
            (*kinds.add(n) == kind && (**names.add(n)).bytes() == name.as_bytes())
                .then(|| *values.add(n))
        });
        found.ok_or("an attribute is missing")
    }
}

/// # Safety
///
/// Unless `length` is zero, as for [`std::slice::from_raw_parts`].
unsafe fn slice<'a, T>(data: *const T, length: usize) -> &'a [T] {
    // SAFETY: the caller promises it.
    if length == 0 { &[] } else { unsafe { std::slice::from_raw_parts(data, length) } }
}

#[repr(C)]
struct CallFrame {
    header: Header,
    api: *const Api,
    context: *const c_void,
    stage: c_int,
    operands: Buffers,
    results: Buffers,
    attributes: Attributes,
}

impl CallFrame {
    fn download(&self) -> Outcome<(Stream, Vec<Vec<u64>>)> {
        let stream = self.stream();
        let copy = |position| {
            let buffer = self.operands.buffer(position)?;
            let width = match buffer.dtype {
                F16::DTYPE | Bf16::DTYPE => 2,
                i32::DTYPE | f32::DTYPE => 4,
                _ => return Err("a buffer has the wrong dtype"),
            };
            // SAFETY: that is the buffer's size.
            unsafe { stream.download(buffer.data, width * buffer.shape().product::<usize>()) }
        };
        Ok((stream, (0..self.operands.count as usize).map(copy).collect::<Outcome<_>>()?))
    }

    /// The program's stream, or the default one on a platform that gives programs none.
    fn stream(&self) -> Stream {
        let header = Header { size: size_of::<GetStream>(), extension: null_mut() };
        let mut get = GetStream { header, context: self.context, stream: null_mut() };
        // SAFETY: a frame that runs an operation has the API.
        self.succeeded(unsafe { ((*self.api).get_stream)(&mut get) });
        Stream(get.stream)
    }

    /// Takes what a function of the API has returned.
    fn succeeded(&self, error: *mut c_void) -> bool {
        if !error.is_null() {
            let header = Header { size: size_of::<OldError>(), extension: null_mut() };
            // SAFETY: the API has made the error, and it is ours to destroy.
            unsafe { ((*self.api).destroy_error)(&mut OldError { header, error }) };
        }
        error.is_null()
    }
}

#[repr(C)]
struct Header {
    size: usize,
    extension: *mut Extension,
}

#[repr(C)]
struct Extension {
    size: usize,
    kind: c_int,
    next: *mut Extension,
    metadata: *mut Metadata,
}

#[repr(C)]
struct Metadata {
    size: usize,
    version: Version,
    traits: u32,
}

#[repr(C)]
struct Version {
    header: Header,
    major: c_int,
    minor: c_int,
}

#[repr(C)]
struct Api {
    header: Header,
    version: Version,
    private: *const c_void,
    create_error: unsafe extern "C" fn(*mut NewError) -> *mut c_void,
    read_error: *const c_void,
    destroy_error: unsafe extern "C" fn(*mut OldError),
    register_handler: *const c_void,
    get_stream: unsafe extern "C" fn(*mut GetStream) -> *mut c_void,
    unused: [*const c_void; 11],
    get_run_id: unsafe extern "C" fn(*mut GetRunId) -> *mut c_void,
}

#[repr(C)]
struct GetRunId {
    header: Header,
    context: *const c_void,
    run_id: i64,
}

#[repr(C)]
struct OldError {
    header: Header,
    error: *mut c_void,
}

#[repr(C)]
struct GetStream {
    header: Header,
    context: *const c_void,
    stream: *mut c_void,
}

#[repr(C)]
struct NewError {
    header: Header,
    message: *const c_char,
    code: c_int,
}

/// Buffers are the only kind of operand and result.
#[repr(C)]
struct Buffers {
    header: Header,
    count: i64,
    kinds: *const c_int,
    buffers: *const *const Buffer,
}

impl Buffers {
    fn buffer(&self, position: usize) -> Outcome<&Buffer> {
        // SAFETY: there are `count` pointers to buffers.
        let found = unsafe { slice(self.buffers, self.count as usize).get(position).map(|b| &**b) };
        found.ok_or("an operand or result is missing")
    }
}

#[repr(C)]
struct Buffer {
    header: Header,
    dtype: c_int,
    data: *mut c_void,
    rank: i64,
    dimensions: *const i64,
}

impl Buffer {
    fn shape(&self) -> impl Iterator<Item = usize> {
        // SAFETY: there are `rank` dimensions.
        unsafe { slice(self.dimensions, self.rank as usize) }.iter().map(|&size| size as usize)
    }

    fn length<T: Plain>(&self) -> Outcome<usize> {
        if self.dtype != T::DTYPE || !self.data.cast::<T>().is_aligned() {
            return Err("a buffer has the wrong dtype or alignment");
        }
        Ok(self.shape().product::<usize>() / T::PARTS)
    }
}

#[repr(C)]
struct Attributes {
    header: Header,
    count: i64,
    kinds: *const c_int,
    names: *const *const Span,
    values: *const *const c_void,
}

#[repr(C)]
struct Scalar {
    dtype: c_int,
    value: *const c_void,
}

#[repr(C)]
struct Span {
    data: *const u8,
    length: usize,
}

impl Span {
    fn bytes(&self) -> &[u8] {
        // SAFETY: a span points to that many bytes.
        unsafe { slice(self.data, self.length) }
    }
}
