//! Which runs consume their donated arguments.

mod support;

use byway_controller::{Action, Executable, Limits, Request, Response};
use byway_protocol::{CALLBACK_STREAM, Code, Command, Error, Execute, Handle, SessionId};
use support::Cluster;

#[test]
fn a_refused_run_keeps_its_donated_arguments() {
    let mut cluster = Cluster::new(2, Limits::default());
    let session = cluster.open_session();
    let (make, step) = (cluster.load(session, &[0], 0), cluster.load(session, &[0], 1));
    let (pair, elsewhere) = (cluster.load(session, &[0], 2), cluster.load(session, &[1], 1));
    let plugin = cluster.load_executable(session, Executable::Plugin { donated: vec![0] });
    let (_, array) = cluster.call(make, &[]);
    cluster.actions();
    let in_callback = Execute { stream: CALLBACK_STREAM, ..cluster.run_of(step, &[array]) };
    let no_plan = Err(Error::invalid("no plan"));
    let refused = [
        ("takes 2 arguments", Request::Execute(cluster.run_of(pair, &[array]))),
        ("has no array", Request::Execute(cluster.run_of(pair, &[array, Handle(1000)]))),
        ("is on devices", Request::Execute(cluster.run_of(elsewhere, &[array]))),
        ("a Python callback cannot run", Request::Execute(in_callback)),
        ("no plan", Request::ExecutePlan(cluster.run_of(plugin, &[array]), no_plan)),
    ];
    for (why, request) in refused {
        let error = cluster.request_now(session, request).unwrap_err();
        assert!(error.code == Code::InvalidArgument && error.message.contains(why), "{error}");
        assert!(!is_deleted(&mut cluster, session, array), "deleted although {error}");
        let is_free = |a: &_| matches!(a, Action::Send(_, Command::Free(_)));
        assert!(!cluster.actions().iter().any(is_free), "freed although {error}");
    }
    let (op, _) = cluster.call(step, &[array]);
    assert_eq!(cluster.sent(), [op]);
}

#[test]
fn a_queued_run_consumes_the_donated_arguments_that_it_is_not_told_to_keep() {
    let mut cluster = Cluster::new(1, Limits::default());
    let session = cluster.open_session();
    let (make, pair) = (cluster.load(session, &[0], 0), cluster.load(session, &[0], 2));
    let args = [cluster.call(make, &[]).1, cluster.call(make, &[]).1];
    let run = Execute { keep: vec![1], ..cluster.run_of(pair, &args) };
    cluster.execute(session, run);
    assert_eq!(args.map(|arg| is_deleted(&mut cluster, session, arg)), [true, false]);
}

fn is_deleted(cluster: &mut Cluster, session: SessionId, array: Handle) -> bool {
    match cluster.request_now(session, Request::IsDeleted(array)) {
        Ok(Response::Deleted(is_deleted)) => is_deleted,
        other => panic!("the handle is unknown: {other:?}"),
    }
}
