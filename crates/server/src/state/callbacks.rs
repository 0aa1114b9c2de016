//! The callbacks that their clients have not taken yet.

use std::collections::VecDeque;

use byway_protocol::{CallbackMessage, CallbackQueueId, Code, Error, Result};
use rustc_hash::FxHashMap;
use tokio::sync::oneshot;

#[derive(Default)]
pub struct CallbackQueues(FxHashMap<CallbackQueueId, Queue>);

#[derive(Default)]
struct Queue {
    unread: VecDeque<CallbackMessage>,
    readers: Vec<oneshot::Sender<CallbackMessage>>,
}

impl CallbackQueues {
    pub fn open(&mut self) -> CallbackQueueId {
        let id = CallbackQueueId(super::secret());
        self.0.insert(id, Queue::default());
        id
    }

    pub fn close(&mut self, id: CallbackQueueId) {
        self.0.remove(&id);
    }

    pub fn post(&mut self, id: CallbackQueueId, mut message: CallbackMessage) {
        let Some(queue) = self.0.get_mut(&id) else { return };
        while let Some(reader) = queue.readers.pop() {
            match reader.send(message) {
                Ok(()) => return,
                Err(returned) => message = returned,
            }
        }
        queue.unread.push_back(message);
    }

    /// The next message.
    pub fn take(
        &mut self,
        id: CallbackQueueId,
    ) -> impl Future<Output = Result<CallbackMessage>> + use<> {
        let (reader, message) = oneshot::channel();
        if let Some(queue) = self.0.get_mut(&id) {
            match queue.unread.pop_front() {
                Some(message) => drop(reader.send(message)),
                None => queue.readers.push(reader),
            }
        }
        async {
            message.await.map_err(|_| Error::new(Code::Cancelled, "the callback queue is closed"))
        }
    }
}
