//! The buffer protocol for arrays that are not in this process.
//!
//! A view that a Python `__buffer__` method returns keeps the method's object alive. So the NumPy
//! copy of an array would keep that array's memory on the workers. A function in the type's own
//! slot can hand out a view that belongs to another object.
#![allow(unsafe_code)]

use std::cell::Cell;
use std::ffi::c_int;
use std::sync::OnceLock;

use pyo3::exceptions::{PyAttributeError, PyException};
use pyo3::prelude::*;
use pyo3::types::PyType;
use pyo3::{PyResult, ffi};

type GetBuffer = unsafe extern "C" fn(*mut ffi::PyObject, *mut ffi::Py_buffer, c_int) -> c_int;

/// Where CPython keeps `tp_as_buffer` in a type, in words. The stable ABI does not say.
const TP_AS_BUFFER: usize = 20;

static FORWARDING: OnceLock<(GetBuffer, Py<PyAny>)> = OnceLock::new();

thread_local! {
    /// The address of the object whose export a signal has just cut short, and the exception.
    static INTERRUPT: Cell<Option<(usize, PyErr)>> = const { Cell::new(None) };
}

/// Raises the exception with which a signal has cut short this thread's last export, if that was of
/// this object. Python cannot catch it for itself, since it may come before the first `try`.
#[pyfunction]
pub fn raise_export_interrupt(object: &Bound<'_, PyAny>) -> PyResult<()> {
    match INTERRUPT.take() {
        Some((address, error)) if address == object.as_ptr().addr() => Err(error),
        _ => Ok(()),
    }
}

/// Has each object of this type export the buffer of `exporter(object)`, unless that is `None`.
/// Only one type can be changed in this way.
#[pyfunction]
pub fn forward_buffers(class: &Bound<'_, PyType>, exporter: Py<PyAny>) -> PyResult<()> {
    let unfit = || PyAttributeError::new_err(format!("cannot replace the buffer slot of {class}"));
    let start = class.as_ptr().cast::<usize>();
    // SAFETY: `class` is a type, and the size of its own type says how many bytes it has. A heap
    // type holds its buffer slots among them. Nothing else is read, and the slot is written only
    // if it holds the function that Python says it does.
    unsafe {
        let size: usize = class.get_type().getattr("__basicsize__")?.extract()?;
        let stock = ffi::PyType_GetSlot(class.as_type_ptr(), ffi::Py_bf_getbuffer);
        let offset = start.add(TP_AS_BUFFER).read().wrapping_sub(start.addr());
        if stock.is_null() || offset >= size || start.byte_add(offset).read() != stock.addr() {
            return Err(unfit());
        }
        let slot = start.byte_add(offset).cast::<GetBuffer>();
        FORWARDING.set((slot.read(), exporter)).map_err(|_| unfit())?;
        slot.write(get_buffer);
    }
    Ok(())
}

unsafe extern "C" fn get_buffer(
    object: *mut ffi::PyObject,
    view: *mut ffi::Py_buffer,
    flags: c_int,
) -> c_int {
    let (stock, exporter) = FORWARDING.get().expect("it is set before the slot is");
    // SAFETY: Python calls the slot with the GIL, a live object and a view to fill.
    unsafe {
        let py = Python::assume_attached();
        INTERRUPT.take();
        match exporter.bind(py).call1((Bound::from_borrowed_ptr(py, object),)) {
            Ok(other) if other.is_none() => stock(object, view, flags),
            Ok(other) => ffi::PyObject_GetBuffer(other.as_ptr(), view, flags),
            Err(error) => {
                if !error.is_instance_of::<PyException>(py) {
                    INTERRUPT.set(Some((object.addr(), error.clone_ref(py))));
                }
                error.restore(py);
                -1
            }
        }
    }
}
