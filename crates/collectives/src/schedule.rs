//! Chooses the owner of each part, and writes every worker's orders.

use std::collections::BTreeMap;
use std::sync::Arc;

use byway_array::{ArraySpec, DType, DeviceId, Region};
use byway_protocol::{Error, Result, Topology, WorkerId};
use rustc_hash::{FxHashMap, FxHashSet};

use crate::plan::{Batch, Offer, Receipt, Term, Window};
use crate::{Arithmetic, WorkerPlan, parts};

/// The most bytes in a part. It is received, added and sent on while it is in the cache.
const LARGEST_PART: usize = 512 << 10;

/// A part is not cut below this size just to spread the work.
const SMALLEST_PART: usize = 4 << 10;

/// From this size on a part travels alone, which needs no copy. Smaller ones share a message.
const LONE_PART: usize = 128 << 10;

/// Each worker is dealt about this many parts of a pack or more, which keeps their shares even.
const PARTS_PER_WORKER: usize = 4;

/// One array to be reduced. All its specs have one shape.
#[derive(Debug, Clone)]
pub struct Leaf {
    /// Its value in each group.
    pub sources: Vec<Arc<ArraySpec>>,
    /// Where each element is accumulated. Without it, the workers of the sources share the work.
    pub via: Option<Arc<ArraySpec>>,
    /// The results, which all get the same value.
    pub targets: Vec<Arc<ArraySpec>>,
}

/// Plans the packs of one call, and balances the workers' loads over all of them.
pub struct Scheduler<'a> {
    topology: &'a Topology,
    arithmetic: &'a Arithmetic,
    /// For each worker, the bytes of the parts that it owns.
    owned: Vec<usize>,
    /// For each worker, the bytes of the terms that it sends.
    sent: Vec<usize>,
}

/// The orders of one pack in the making.
struct Pack<'a> {
    arithmetic: &'a Arithmetic,
    dtype: DType,
    orders: BTreeMap<WorkerId, WorkerPlan>,
    /// The position of a shard in its worker's `reads`.
    reads: FxHashMap<(usize, DeviceId), usize>,
    /// Each owner's batch of small parts that still has room.
    open: FxHashMap<WorkerId, OpenBatch>,
    last_tag: u64,
}

#[derive(Default)]
struct OpenBatch {
    /// Its position among its owner's batches.
    index: usize,
    /// The size of its results.
    bytes: usize,
    inbound: FxHashMap<WorkerId, Message>,
    outbound: FxHashMap<WorkerId, Message>,
}

/// A message's position in the owner's batch and in the other worker's orders, and its size so far.
struct Message {
    here: usize,
    there: usize,
    bytes: usize,
}

/// Elements on some worker.
type Located = (WorkerId, Window);

impl<'a> Scheduler<'a> {
    /// A scheduler whose workers have no load yet.
    pub fn new(topology: &'a Topology, arithmetic: &'a Arithmetic) -> Self {
        let idle = vec![0; topology.workers().len()];
        Self { topology, arithmetic, owned: idle.clone(), sent: idle }
    }

    /// The orders of each worker that takes part in a pack, whose leaves have one dtype. The inputs
    /// of its task are the leaves' sources in order, and the outputs their targets.
    pub fn pack(&mut self, leaves: &[Leaf]) -> Result<BTreeMap<WorkerId, WorkerPlan>> {
        let dtype = self.check(leaves)?;
        let devices = leaves.iter().flat_map(|leaf| &leaf.sources).flat_map(|s| s.devices().iter());
        let workers: FxHashSet<_> = devices.map(|&device| self.home(device)).collect();
        let elements = leaves.iter().map(|leaf| leaf.sources[0].shape().elements());
        let share = elements.fold(0, usize::saturating_add) / (PARTS_PER_WORKER * workers.len());
        let limit = share.clamp(SMALLEST_PART / dtype.size(), LARGEST_PART / dtype.size());
        let mut pack = Pack {
            arithmetic: self.arithmetic,
            dtype,
            orders: BTreeMap::new(),
            reads: FxHashMap::default(),
            open: FxHashMap::default(),
            last_tag: 0,
        };
        let mut first_input = 0;
        for leaf in leaves {
            self.add_leaf(&mut pack, leaf, first_input, limit)?;
            first_input += leaf.sources.len();
        }
        Ok(pack.orders)
    }

    /// The dtype of the sources, if the leaves make sense.
    fn check(&self, leaves: &[Leaf]) -> Result<DType> {
        let first = leaves.first().and_then(|leaf| leaf.sources.first());
        let dtype = first.ok_or_else(|| Error::invalid("a pack has nothing to reduce"))?.dtype();
        let result = self.arithmetic.result_dtype(dtype)?;
        let fits = |leaf: &Leaf| {
            let is_here = |spec: &Arc<ArraySpec>| {
                spec.shape() == leaf.sources[0].shape()
                    && spec.devices().iter().all(|&device| self.topology.worker(device).is_some())
            };
            self.arithmetic.takes(leaf.sources.len())
                && !leaf.targets.is_empty()
                && leaf.sources.iter().all(|spec| is_here(spec) && spec.dtype() == dtype)
                && leaf.targets.iter().all(|spec| is_here(spec) && spec.dtype() == result)
                && leaf.via.iter().all(is_here)
        };
        match leaves.iter().all(fits) {
            true => Ok(dtype),
            false => {
                Err(Error::invalid("the arrays of a pack do not fit each other or the cluster"))
            }
        }
    }

    fn add_leaf(
        &mut self,
        pack: &mut Pack<'_>,
        leaf: &Leaf,
        first_input: usize,
        limit: usize,
    ) -> Result<()> {
        let specs: Vec<_> = leaf.sources.iter().chain(&leaf.targets).chain(&leaf.via).collect();
        let regions = specs.iter().map(|spec| parts::regions(spec)).collect::<Result<Vec<_>>>()?;
        let homes = |spec: &&Arc<ArraySpec>| spec.devices().iter().map(|&d| self.home(d)).collect();
        let homes: Vec<Vec<WorkerId>> = specs.iter().map(homes).collect();
        let sources = 0..leaf.sources.len();
        let targets = sources.end..sources.end + leaf.targets.len();
        let hosts = if leaf.via.is_some() { targets.end..specs.len() } else { sources.clone() };
        let (element, result_element) = (pack.dtype.size(), leaf.targets[0].dtype().size());

        let mut buffers = FxHashMap::default();
        for array in targets.clone() {
            for (&worker, region) in homes[array].iter().zip(&regions[array]) {
                let orders = pack.orders(worker);
                let buffer = *buffers.entry((worker, region)).or_insert_with(|| {
                    orders.buffers.push(region.shape.elements() * result_element);
                    orders.buffers.len() - 1
                });
                orders.results.push(buffer);
            }
        }

        for cell in parts::cells(specs[0].shape(), &regions)? {
            let holders = |array: usize| cell.holders[array].iter().map(move |&n| (array, n));
            let needs = targets.clone().flat_map(holders).map(|(array, shard)| {
                let (worker, region) = (homes[array][shard], &regions[array][shard]);
                ((worker, buffers[&(worker, region)]), region)
            });
            let needs: BTreeMap<_, &Region> = needs.collect();
            let mut pieces = Vec::new();
            parts::split(cell.region.clone(), limit, &mut pieces);
            for part in &pieces {
                let bytes = part.shape.elements() * element;
                let candidates = hosts.clone().flat_map(holders).map(|(a, shard)| homes[a][shard]);
                let owner = candidates.min_by_key(|worker| self.owned[worker.index()]);
                let owner = owner.expect("every array holds every cell");
                self.owned[owner.index()] += bytes;
                let term = |array: usize| {
                    let cost = |&shard: &usize| {
                        let worker = homes[array][shard];
                        (worker != owner, self.sent[worker.index()])
                    };
                    let shard = cell.holders[array].iter().copied().min_by_key(cost);
                    let shard = shard.expect("every array holds every cell");
                    let (worker, device) = (homes[array][shard], specs[array].devices()[shard]);
                    self.sent[worker.index()] += if worker == owner { 0 } else { bytes };
                    let read = pack.read(worker, (first_input + array, device));
                    (worker, Window::of(read, part, &regions[array][shard], element))
                };
                let terms = sources.clone().map(term).collect();
                let places = needs.iter().map(|(&(worker, buffer), region)| {
                    (worker, Window::of(buffer, part, region, result_element))
                });
                pack.add_part(owner, terms, places.collect());
            }
        }
        Ok(())
    }

    fn home(&self, device: DeviceId) -> WorkerId {
        self.topology.worker(device).expect("the device was checked")
    }
}

impl Pack<'_> {
    fn orders(&mut self, worker: WorkerId) -> &mut WorkerPlan {
        self.orders.entry(worker).or_insert_with(|| WorkerPlan {
            reads: Vec::new(),
            results: Vec::new(),
            arithmetic: self.arithmetic.clone(),
            dtype: self.dtype,
            buffers: Vec::new(),
            offers: Vec::new(),
            batches: Vec::new(),
            receipts: Vec::new(),
        })
    }

    fn read(&mut self, worker: WorkerId, shard: (usize, DeviceId)) -> usize {
        if let Some(&known) = self.reads.get(&shard) {
            return known;
        }
        let position = push(&mut self.orders(worker).reads, shard);
        self.reads.insert(shard, position);
        position
    }

    /// `places` is sorted by worker, and not empty.
    fn add_part(&mut self, owner: WorkerId, terms: Vec<Located>, places: Vec<Located>) {
        let bytes = places[0].1.bytes;
        let is_lone = bytes >= LONE_PART;
        let open = if is_lone { None } else { self.open.remove(&owner) };
        let mut open = open.unwrap_or_else(|| OpenBatch {
            index: push(&mut self.orders(owner).batches, Batch::default()),
            ..OpenBatch::default()
        });
        let mut batch = std::mem::take(&mut self.orders(owner).batches[open.index]);

        let term = |(worker, window): Located| {
            if worker == owner {
                return Term::Local(window);
            }
            let message = open.inbound.entry(worker).or_insert_with(|| {
                let tag = self.next_tag();
                let there = push(&mut self.orders(worker).offers, Offer { tag, windows: vec![] });
                Message { here: push(&mut batch.fetches, (worker, tag)), there, bytes: 0 }
            });
            let fetched = Window::dense(message.here, message.bytes, window.bytes);
            message.bytes += window.bytes;
            self.orders(worker).offers[message.there].push(window);
            Term::Fetched(fetched)
        };
        let terms = terms.into_iter().map(term).collect();
        batch.parts.push((terms, bytes));

        for places in places.chunk_by(|a, b| a.0 == b.0) {
            let at = |offset| places.iter().map(move |(_, window)| (offset, window.clone()));
            let worker = places[0].0;
            if worker == owner {
                batch.places.extend(at(open.bytes));
                continue;
            }
            let message = open.outbound.entry(worker).or_insert_with(|| {
                let tag = self.next_tag();
                let receipt = Receipt { from: owner, tag, places: Vec::new() };
                let there = push(&mut self.orders(worker).receipts, receipt);
                let here = push(&mut batch.offers, Offer { tag, windows: Vec::new() });
                Message { here, there, bytes: 0 }
            });
            batch.offers[message.here].push(Window::dense(0, open.bytes, bytes));
            self.orders(worker).receipts[message.there].places.extend(at(message.bytes));
            message.bytes += bytes;
        }

        self.orders(owner).batches[open.index] = batch;
        open.bytes += bytes;
        if !is_lone && open.bytes < LARGEST_PART {
            self.open.insert(owner, open);
        }
    }

    fn next_tag(&mut self) -> u64 {
        self.last_tag += 1;
        self.last_tag
    }
}

/// Appends an item and gives its position.
fn push<T>(items: &mut Vec<T>, item: T) -> usize {
    items.push(item);
    items.len() - 1
}
