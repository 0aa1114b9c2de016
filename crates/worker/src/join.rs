//! Getting a slot in a cluster.

use std::net::IpAddr;
use std::time::Duration;

use byway_protocol::{Admission, Code, Error, Machine, Registration, Report, Result, Welcome};
use byway_transport::{Address, Inbox, Outbox, Role, dial, interface_addresses};
use tokio::net::UdpSocket;
use tokio::time::{Instant, sleep};

use crate::{Options, Platform};

const RETRY: Duration = Duration::from_millis(500);
const PREDECESSOR_TIMEOUT: Duration = Duration::from_secs(30);
const PREDECESSOR_POLL: Duration = Duration::from_millis(10);
const BOOT_ID: &str = "/proc/sys/kernel/random/boot_id";

/// Waits for the controller, and then for a slot and the cluster's other workers.
pub async fn join(options: &Options, platform: &dyn Platform) -> Result<(Inbox, Outbox, Welcome)> {
    let advertised = match &options.advertise {
        Some(host) => own_addresses(host).await?,
        None => Vec::new(),
    };
    if let Some(ip) = advertised.iter().find(|ip| !ip.is_loopback())
        && options.credentials.is_none()
    {
        let why = format!("cannot advertise {ip}: an address beyond loopback takes credentials");
        return Err(Error::new(Code::PermissionDenied, why));
    }
    let (mut deadline, mut has_said) = (Instant::now() + options.join_timeout, false);
    loop {
        let error = match register(options, platform, &advertised).await {
            Ok((mut inbox, outbox)) => match await_welcome(options, &mut inbox, &outbox).await {
                Ok(answer) => match answer {
                    Ok(welcome) => return Ok((inbox, outbox, welcome)),
                    Err(error) => {
                        deadline = Instant::now() + options.join_timeout;
                        error.context(format_args!("cannot join {}", options.controller))
                    }
                },
                Err(error) => {
                    (deadline, has_said) = (Instant::now() + options.join_timeout, false);
                    error.context("lost the controller")
                }
            },
            Err(error) => error,
        };
        if error.code != Code::Unavailable || Instant::now() >= deadline {
            return Err(error);
        }
        if !std::mem::replace(&mut has_said, true) {
            tracing::warn!("{error}; trying again for {} s", options.join_timeout.as_secs_f32());
        }
        sleep(RETRY).await;
    }
}

/// Waits, but not for ever, until a process on this machine has ended and so has freed its GPUs.
pub async fn outlast(pid: u32) {
    // A process that has ended and has not been reaped has one thread, and no memory.
    let is_running = || {
        let status = std::fs::read_to_string(format!("/proc/{pid}/status"));
        status.is_ok_and(|text| !(text.contains("\nState:\tZ") && text.contains("\nThreads:\t1\n")))
    };
    let deadline = Instant::now() + PREDECESSOR_TIMEOUT;
    while is_running() && Instant::now() < deadline {
        sleep(PREDECESSOR_POLL).await;
    }
}

/// The outer error is the connection's, and the inner one a refusal.
async fn await_welcome(
    options: &Options,
    inbox: &mut Inbox,
    outbox: &Outbox,
) -> Result<Result<Welcome>> {
    let mut interval = None;
    loop {
        let heartbeats = async {
            let Some(interval) = interval else { return std::future::pending().await };
            loop {
                sleep(interval).await;
                outbox.send(&Report::Alive(0));
            }
        };
        let frame = tokio::select! {
            frame = inbox.next::<Result<Admission>>() => frame?,
            never = heartbeats => never,
        };
        match frame.message {
            Ok(Admission::Standby(every)) => interval = Some(every),
            Ok(Admission::Welcome(welcome)) => return Ok(Ok(welcome)),
            Err(refusal) => return Ok(Err(refusal)),
        }
        if options.supervisor.is_none() {
            tracing::warn!("this worker is a spare, and waits for a slot");
        }
    }
}

async fn register(
    options: &Options,
    platform: &dyn Platform,
    advertised: &[IpAddr],
) -> Result<(Inbox, Outbox)> {
    let stream = dial(&options.controller, Role::Worker, options.credentials.as_ref()).await?;
    let routed = stream.local_address()?.ip();
    let rank = |ip: &&IpAddr| (ip.is_loopback(), ip.is_ipv4() != routed.is_ipv4());
    let chosen = advertised.iter().min_by_key(rank);
    let (inbox, outbox) = stream.into_control_link();
    let host: String = nix::unistd::gethostname().unwrap_or_default().to_string_lossy().into();
    outbox.send(&Registration {
        slot: options.slot,
        former_slot: options.former_slot,
        is_spare: options.is_spare,
        supervisor: options.supervisor,
        devices: platform.device_count(),
        failure_domain: options.failure_domain.clone().unwrap_or(host.clone()),
        host,
        pid: std::process::id(),
        ip: *chosen.unwrap_or(&routed),
        // Without credentials it must stay on loopback.
        is_advertised: chosen.is_some() || options.credentials.is_none(),
        engine: platform.name(),
        machine: Machine {
            boot_id: std::fs::read_to_string(BOOT_ID).unwrap_or_default(),
            addresses: interface_addresses().map(|(_, ip)| ip).collect(),
            user: nix::unistd::geteuid().as_raw(),
            first_gpu: platform.first_gpu(),
            takes_any_gpus: options.takes_any_gpus && platform.first_gpu().is_some(),
        },
    });
    Ok((inbox, outbox))
}

/// This machine's addresses that an interface, a name or an IP address stands for. Gloo tells its
/// peers the address that it has bound, so one that is only forwarded here is of no use.
async fn own_addresses(host: &str) -> Result<Vec<IpAddr>> {
    let find = async {
        let of_interface = interface_addresses().filter(|(name, _)| name == host);
        let mut named = Vec::from_iter(of_interface.map(|(_, ip)| ip));
        if named.is_empty() {
            named.extend(host.parse::<Address>()?.resolve().await?.iter().map(|found| found.ip()));
        }
        let mut own = Vec::new();
        for ip in named {
            if !ip.is_unspecified() && UdpSocket::bind((ip, 0)).await.is_ok() {
                own.push(ip);
            }
        }
        let foreign = Error::invalid("it is no address or interface of this machine");
        if own.is_empty() { Err(foreign) } else { Ok(own) }
    };
    find.await.map_err(|error| error.context(format_args!("cannot advertise {host}")))
}
