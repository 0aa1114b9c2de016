//! Each session's table of array handles. No handle reaches another session's arrays.

use byway_protocol::{Error, Handle, Result, SessionId};

use crate::sessions::ended;
use crate::{Array, Controller};

impl Controller {
    /// The arrays behind these handles, or the first error that one of them holds.
    pub fn arrays(&self, session: SessionId, handles: &[Handle]) -> Result<Vec<Array>> {
        let table = self.sessions.get(&session).map(|session| &session.arrays);
        let find = |handle: &Handle| match table.and_then(|table| table.get(handle)) {
            Some(Some(entry)) => entry.clone(),
            Some(None) => Err(Error::invalid("the array has been deleted or donated")),
            None => Err(unknown(*handle)),
        };
        // Collecting results would grow the list step by step.
        let mut arrays = Vec::with_capacity(handles.len());
        handles.iter().try_for_each(|handle| find(handle).map(|array| arrays.push(array)))?;
        Ok(arrays)
    }

    /// Whether an array was deleted or donated.
    pub(crate) fn is_deleted(&self, session: SessionId, handle: Handle) -> Result<bool> {
        let entry = self.sessions.get(&session).and_then(|session| session.arrays.get(&handle));
        entry.map(Option::is_none).ok_or_else(|| unknown(handle))
    }

    /// Gives each handle its array, or all of them the error. Returns that error, or why the
    /// arrays do not fit the handles.
    pub(crate) fn bind(
        &mut self,
        session: SessionId,
        handles: &[Handle],
        arrays: Result<Vec<Array>>,
    ) -> Result<()> {
        let Some(session) = self.sessions.get_mut(&session) else {
            return Err(ended());
        };
        let arrays = arrays.and_then(|arrays| match arrays.len() == handles.len() {
            true => Ok(arrays),
            false => Err(Error::invalid(format!(
                "{} handles for {} arrays",
                handles.len(),
                arrays.len()
            ))),
        });
        let mut outcome = arrays.as_ref().map(|_| ()).map_err(Error::clone);
        let mut arrays = arrays.map(Vec::into_iter);
        for &handle in handles {
            let entry = arrays.as_mut().map_err(|error| error.clone());
            let entry = entry.map(|arrays| arrays.next().expect("the lengths were compared"));
            let std::collections::hash_map::Entry::Vacant(vacant) = session.arrays.entry(handle)
            else {
                outcome = Err(Error::invalid(format!("array handle {handle} is already in use")));
                continue;
            };
            if let Ok(array) = &entry {
                self.buffers.hold(&array.shards);
            }
            vacant.insert(Some(entry));
        }
        outcome
    }

    /// Lets go of the arrays' data and keeps their handles. Unknown handles are passed over.
    pub(crate) fn delete(&mut self, session: SessionId, handles: impl IntoIterator<Item = Handle>) {
        let Some(session) = self.sessions.get_mut(&session) else { return };
        session.has_released = true;
        for handle in handles {
            if let Some(Ok(array)) = session.arrays.get_mut(&handle).and_then(Option::take) {
                self.buffers.release(&array.shards);
            }
        }
    }

    /// Forgets the handles. Unknown ones are passed over.
    pub(crate) fn destruct(&mut self, session: SessionId, handles: &[Handle]) {
        let Some(session) = self.sessions.get_mut(&session) else { return };
        session.has_released = true;
        for handle in handles {
            if let Some(Some(Ok(array))) = session.arrays.remove(handle) {
                self.buffers.release(&array.shards);
            }
        }
    }
}

fn unknown(handle: Handle) -> Error {
    Error::invalid(format!("this session has no array with handle {handle}"))
}
