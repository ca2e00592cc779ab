//! Turns the library's errors into the package's exceptions.

use std::error::Error;

use pyo3::prelude::*;

/// An exception on its way to the caller. `?` makes one of the library's error as well as of Python's.
pub(crate) struct Exception(pub PyErr);

pub(crate) type Result<T> = std::result::Result<T, Exception>;

impl From<mega_loader::Error> for Exception {
    fn from(error: mega_loader::Error) -> Self {
        Python::attach(|py| {
            // What a callback has raised goes on as it is. It may be a `KeyboardInterrupt`.
            if let Some(raised) = error.source().and_then(|source| source.downcast_ref::<PyErr>()) {
                return Self(raised.clone_ref(py));
            }
            let arguments = (error.kind().to_string(), error.to_string(), error.hint());
            let errors = py.import("mega_loader._core.errors");
            match errors.and_then(|errors| errors.call_method1("of_kind", arguments)) {
                Ok(exception) => Self(PyErr::from_value(exception)),
                Err(failure) => Self(failure),
            }
        })
    }
}

impl From<PyErr> for Exception {
    fn from(error: PyErr) -> Self {
        Self(error)
    }
}

impl From<Exception> for PyErr {
    fn from(exception: Exception) -> Self {
        exception.0
    }
}
