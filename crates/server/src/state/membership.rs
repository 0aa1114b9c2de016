//! Tells the rest of the process when a worker has come or gone.

use std::sync::Arc;

use byway_array::DeviceId;
use byway_controller::{Config, Controller, MembershipChange};
use byway_ifrt::{Cluster, Device};
use byway_protocol::DeviceInfo;
use tokio::sync::{broadcast, watch};

/// The changes that a slow reader may lag behind by, beyond a few for each slot.
const SPARE_CHANGES: usize = 1024;

pub struct Membership {
    changes: broadcast::Sender<MembershipChange>,
    /// How often a worker has come up or been lost, and whether all are up.
    summary: watch::Sender<(u64, bool)>,
    /// Set once every worker has been up.
    cluster: watch::Sender<Option<Arc<Cluster>>>,
    expects_losses: bool,
}

impl Membership {
    pub fn new(config: Config) -> Self {
        let changes = broadcast::Sender::new(4 * config.workers as usize + SPARE_CHANGES);
        let (summary, cluster) = Default::default();
        Self { changes, summary, cluster, expects_losses: false }
    }

    pub fn subscribe(&self) -> broadcast::Receiver<MembershipChange> {
        self.changes.subscribe()
    }

    pub fn summary(&self) -> watch::Receiver<(u64, bool)> {
        self.summary.subscribe()
    }

    pub fn is_formed(&self) -> bool {
        self.cluster.borrow().is_some()
    }

    pub fn formed(&self) -> impl Future<Output = Arc<Cluster>> + use<> {
        let mut cluster = self.cluster.subscribe();
        async move {
            let formed =
                cluster.wait_for(Option::is_some).await.expect("the driver lives for ever");
            formed.clone().expect("it was waited for")
        }
    }

    pub fn expect_losses(&mut self) {
        self.expects_losses = true;
    }

    pub fn announce(&mut self, change: MembershipChange, controller: &Controller) {
        match &change {
            MembershipChange::Joined(..)
            | MembershipChange::Renumbered(_)
            | MembershipChange::SpareWaiting(_)
            | MembershipChange::SpareLost(..)
            | MembershipChange::SuccessorWanted(_) => {}
            MembershipChange::Formed => {
                self.cluster.send_replace(Some(Arc::new(Self::describe(controller))));
            }
            MembershipChange::Up(_)
            | MembershipChange::Released { .. }
            | MembershipChange::Lost { .. } => {
                let is_whole = controller.is_whole();
                self.summary.send_modify(|summary| *summary = (summary.0 + 1, is_whole));
            }
        }
        if let MembershipChange::Lost { error, was_up: true, .. } = &change
            && !self.expects_losses
        {
            tracing::warn!("{error}");
        }
        let _ = self.changes.send(change);
    }

    /// The cluster as clients see it.
    fn describe(controller: &Controller) -> Cluster {
        let info = |slot: usize| controller.slots()[slot].info.clone().expect("it has been up");
        let (topology, mut devices) = (controller.topology(), Vec::new());
        for worker in topology.workers() {
            let (kind, slice) = (info(worker.index()).kind, controller.slice(worker));
            let device = |id| Device { id: DeviceId(id), kind: kind.clone(), worker, slice };
            devices.extend(topology.devices(worker).map(device));
        }
        let DeviceInfo { platform, platform_version, attributes, .. } = info(0);
        Cluster { platform, platform_version, attributes, devices }
    }
}
