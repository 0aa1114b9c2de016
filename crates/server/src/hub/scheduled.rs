//! What a controller does for a scheduler: admits workers from elsewhere, and shows a preemption.

use std::net::{Ipv4Addr, SocketAddr};

use byway_link::{Gate, Result};

use crate::Server;

impl Server {
    /// Gives an address at which other hosts can reach it. One that is on loopback stays there for
    /// its own user, and takes a second port for those who have its credentials.
    pub async fn open_to_other_hosts(&self) -> Result<SocketAddr> {
        if !self.address.ip().is_loopback() {
            return Ok(self.address);
        }
        let (options, anywhere) = (&self.hub.options, SocketAddr::from((Ipv4Addr::UNSPECIFIED, 0)));
        let gate =
            Gate::open(&anywhere.into(), options.credentials.clone(), options.patience()).await?;
        let (address, hub) = (gate.address(), self.hub.clone());
        let (grpc, connections) = tokio::sync::mpsc::unbounded_channel();
        tokio::spawn(crate::grpc::serve(hub.clone(), connections));
        tokio::spawn(gate.serve(move |arrival| crate::route(hub.clone(), arrival, grpc.clone())));
        Ok(address)
    }

    /// Notes in the status that it is about to be ended.
    pub fn preempt(&self) {
        self.hub.lock().tally.is_preempted = true;
    }

    /// How many JAX clients are connected.
    pub fn clients(&self) -> usize {
        self.hub.lock().sessions.len()
    }
}
