//! Errors on their way between Python and the cluster.

use byway_protocol::{Code, Error, Result};
use pyo3::exceptions::{PyMemoryError, PyRuntimeError};
use pyo3::prelude::*;

pyo3::create_exception!(
    byway,
    ClusterError,
    PyRuntimeError,
    "A cluster could not be started, reached or asked."
);

/// The status names that keep their meaning when they come from the engine.
const CODES: [(&str, Code); 5] = [
    ("INVALID_ARGUMENT", Code::InvalidArgument),
    ("RESOURCE_EXHAUSTED", Code::ResourceExhausted),
    ("FAILED_PRECONDITION", Code::FailedPrecondition),
    ("UNIMPLEMENTED", Code::Unimplemented),
    ("DATA_LOSS", Code::DataLoss),
];

/// pathwaysutils retries for ever when it finds one of these in an error's text.
const SLICE_DOWN_WORDS: [&str; 3] = ["INTERNAL", "NOT_FOUND", "DEADLINE_EXCEEDED"];

/// How XLA says that a custom call has no target.
const MISSING_KERNEL: [&str; 2] = ["No FFI handler registered", "No registered implementation"];

pub fn to_python(error: Error) -> PyErr {
    match error.code {
        Code::DataLoss => ClusterError::new_err(format!("DATA_LOSS: {error}")),
        _ => ClusterError::new_err(error.to_string()),
    }
}

/// Runs Python code on this thread and converts its exception.
pub fn with_python<T>(body: impl FnOnce(Python<'_>) -> PyResult<T>) -> Result<T> {
    Python::attach(|py| body(py).map_err(|error| from_python(py, &error)))
}

fn from_python(py: Python<'_>, error: &PyErr) -> Error {
    let text = error.value(py).to_string();
    let named = CODES
        .iter()
        .find_map(|(name, code)| Some((*code, text.strip_prefix(name)?.strip_prefix(": ")?)));
    let (code, message) = match named {
        Some(named) => named,
        None if error.is_instance_of::<PyMemoryError>(py) => {
            (Code::ResourceExhausted, "out of memory")
        }
        None => (Code::Unknown, text.strip_prefix("UNKNOWN: ").unwrap_or(&text)),
    };
    let soften =
        |text: String, word: &&str| text.replace(word, &word.to_lowercase().replace('_', " "));
    let mut message = SLICE_DOWN_WORDS.iter().fold(message.to_owned(), soften);
    if MISSING_KERNEL.iter().any(|words| message.contains(words)) {
        message += "\nA kernel must be registered on the workers: name the module that does so with \
                    --worker-import, or with byway.import_on_workers";
    }
    let secondary = ["Gloo", "gloo/", "NCCL"].iter().any(|library| message.contains(library));
    Error { secondary, ..Error::new(code, message) }
}
