//! Writes shares to the snapshot folder, and reads them back.
//!
//! A file holds the length of the share's header, the header, and the pieces. The controller knows
//! the share's hash, which covers the header's hashes, which cover the pieces.

use std::io::Read;
use std::sync::Arc;

use bytes::Bytes;
use byway_checkpoint::{Io, SnapshotFolder};
use byway_protocol::{Code, Error, Holder, Result, Share, ShareCopy, decode, digest};
use byway_transport::AlignedBuf;

use super::snapshot::{Header, into_pieces, share_digest};
use crate::buffers::shares::{Contents, Shares};
use crate::{TaskProgress, blocking};

/// Stops an operation's threads when its task is cancelled.
struct Stopper(Arc<Io>);

impl Drop for Stopper {
    fn drop(&mut self) {
        self.0.stop();
    }
}

/// Fails unless this worker sees the folder and can write there.
pub async fn check(location: String) -> Result<()> {
    let name = [format!("probe-{:016x}", getrandom::u64().unwrap_or_default())];
    with_folder(&location, &TaskProgress::default(), move |folder| {
        let written = folder.write(vec![(name[0].clone(), Vec::new())]);
        folder.remove(&name);
        written
    })
    .await
}

/// Returns once the shares are durable. Safe to cancel.
pub async fn store(
    location: &str,
    copies: Vec<ShareCopy>,
    shares: &Shares,
    progress: &TaskProgress,
) -> Result<()> {
    if copies.is_empty() {
        return Ok(());
    }
    let file = |copy: &ShareCopy| {
        let mut parts = into_pieces(shares.find(copy.share, |_| {})?);
        parts.insert(0, Bytes::copy_from_slice(&(parts[0].len() as u64).to_le_bytes()));
        Ok((name(copy), parts))
    };
    let files = copies.iter().map(file).collect::<Result<_>>()?;
    with_folder(location, progress, |folder| folder.write(files)).await
}

/// Fails with `DATA_LOSS` if a file is missing or damaged, and with `UNAVAILABLE` if the folder
/// cannot be read. Safe to cancel.
pub async fn load(
    location: &str,
    mut copies: Vec<ShareCopy>,
    shares: &Shares,
    progress: &TaskProgress,
) -> Result<()> {
    copies.retain(|copy| !is_loaded(copy, shares));
    if copies.is_empty() {
        return Ok(());
    }
    let files = copies.iter().map(|copy| (name(copy), copy.share)).collect();
    let place = location.to_owned();
    let read = move |name: &str, share, file: Option<(&mut dyn Read, u64)>| {
        let damaged = |how| {
            let message = format!("the snapshot is damaged: {place}/{name} {how}");
            Error::new(Code::DataLoss, message)
        };
        let (file, len) = file.ok_or_else(|| damaged("is missing"))?;
        read_share(file, len, share)?.ok_or_else(|| damaged("does not match its checksum"))
    };
    let loaded = with_folder(location, progress, |folder| folder.read(files, read)).await;
    let loaded = loaded.map_err(|error| match error.code {
        Code::DataLoss => error,
        _ => Error { code: Code::Unavailable, ..error },
    })?;
    copies.iter().zip(loaded).for_each(|(copy, contents)| shares.put(copy.share, contents));
    Ok(())
}

/// Whether the share is to come from storage, and an earlier try has read it.
pub fn is_loaded(copy: &ShareCopy, shares: &Shares) -> bool {
    matches!(copy.peer, Holder::Storage(_)) && shares.find(copy.share, |_| {}).is_ok()
}

fn name(copy: &ShareCopy) -> String {
    copy.share.file_name(copy.peer).expect("the copy goes to or comes from storage")
}

async fn with_folder<T: Send + 'static>(
    location: &str,
    progress: &TaskProgress,
    work: impl FnOnce(SnapshotFolder) -> Result<T> + Send + 'static,
) -> Result<T> {
    let (location, io) = (location.to_owned(), Arc::<Io>::default());
    let _stopper = Stopper(io.clone());
    progress.follow_io(io.clone());
    blocking(move || work(SnapshotFolder::open(&location, io)?)).await
}

/// Gives `None` unless these `len` bytes are that share.
fn read_share(file: &mut dyn Read, len: u64, share: Share) -> Result<Option<Contents>> {
    let mut left = len;
    let mut take = |count: u64| -> Result<Option<Bytes>> {
        let Some(rest) = left.checked_sub(count) else { return Ok(None) };
        let mut bytes = AlignedBuf::to_overwrite(count as usize)?;
        file.read_exact(&mut bytes)?;
        left = rest;
        Ok(Some(bytes.freeze()))
    };
    let Some(size) = take(8)? else { return Ok(None) };
    let size = u64::from_le_bytes(size[..].try_into().expect("eight were taken"));
    let header = take(size)?.and_then(|header| decode::<Header>(&header).ok());
    let is_right = |(sizes, order): &Header| {
        share_digest(sizes.iter().map(|piece| piece.0), order) == Ok(share.digest)
    };
    let Some((sizes, order)) = header.filter(is_right) else { return Ok(None) };
    let mut pieces = Vec::with_capacity(sizes.len());
    for (wanted, size) in sizes {
        match take(size as u64)? {
            Some(bytes) if digest(&bytes) == wanted => pieces.push((wanted, bytes)),
            _ => return Ok(None),
        }
    }
    Ok((left == 0).then_some(Contents { pieces, order, twin: None }))
}

#[cfg(test)]
mod tests {
    use byway_protocol::KeptId;

    use super::*;

    #[test]
    fn a_file_with_any_bit_flipped_or_of_another_length_is_refused() {
        let pieces = [&b"first shard"[..], b"", b"other shard"];
        let pieces = Vec::from_iter(pieces.map(|bytes| (digest(bytes), Bytes::from(bytes))));
        let contents = Contents { pieces, order: vec![0, 2, 0, 1], twin: None };
        let hash = share_digest(contents.pieces.iter().map(|piece| piece.0), &contents.order);
        let share = Share { id: KeptId(1), digest: hash.unwrap() };
        let parts = into_pieces(contents.clone());
        let file = [&(parts[0].len() as u64).to_le_bytes()[..], &parts.concat()].concat();
        let read = |mut bytes: &[u8]| {
            let len = bytes.len() as u64;
            read_share(&mut bytes, len, share).unwrap().map(|contents| contents.shards())
        };
        assert_eq!(read(&file), Some(contents.shards()));
        assert_eq!(read(&[&file[..], &[0]].concat()), None);
        for bit in 0..8 * file.len() {
            let mut flipped = file.clone();
            flipped[bit / 8] ^= 1 << (bit % 8);
            assert_eq!((read(&flipped), read(&file[..bit / 8])), (None, None), "bit {bit}");
        }
    }
}
