use base64::Engine;
use base64::prelude::BASE64_STANDARD;

use super::fixtures::*;
use super::*;
use crate::amqp::{Properties, Refusal, ReplyCode, Value};
use crate::message::{ConnectionId, QueueId};

fn start() -> (Planner, VhostId) {
    let mut planner = Planner::new(3);
    let vhost = planner.first_start(&FirstStart::default()).unwrap();
    (planner, vhost)
}

fn connection(shard: u16, slot: u32) -> ConnectionId {
    ConnectionId { shard, slot, serial: 0 }
}

fn queue_id(outcome: Outcome) -> QueueId {
    match outcome {
        Ok(Reply::Queue { id, .. }) => id,
        other => panic!("expected a queue, got {other:?}"),
    }
}

#[track_caller]
fn assert_refused<T: std::fmt::Debug>(outcome: Result<T, Refusal>, code: ReplyCode, text: &str) {
    let refusal = outcome.unwrap_err();
    assert!(refusal.code == code && refusal.text.contains(text), "{refusal:?} lacks {code:?} or {text:?}");
}

fn with_flags(mut request: Request, set: (bool, bool, Option<ConnectionId>)) -> Request {
    match &mut request {
        Request::DeclareQueue { durable, auto_delete, exclusive, connection, .. } => {
            (*durable, *auto_delete, *connection) = set;
            *exclusive = set.2.is_some();
        }
        Request::DeclareExchange { durable, auto_delete, .. } => (*durable, *auto_delete) = (set.0, set.1),
        _ => unreachable!(),
    }
    request
}

fn settings(planner: &Planner, id: QueueId) -> &QueueSettings {
    &planner.topology().queue_by_id(id).unwrap().settings
}

fn route(
    planner: &Planner,
    vhost: VhostId,
    exchange: &str,
    keys: &[&[u8]],
    headers: Entries,
) -> Vec<QueueId> {
    let (topology, headers, mut routes) = (planner.topology(), table(headers), Routes::default());
    let properties = Properties { headers: Some(headers.as_table()), ..Properties::default() };
    topology.route(topology.exchange(vhost, exchange).unwrap().id, keys, &properties, &mut routes);
    routes.queues
}

#[test]
fn queues_are_spread_over_the_shards_and_exclusive_ones_stay_with_their_connection() {
    let (mut planner, vhost) = start();
    let shards =
        ["a", "b", "c", "d"].map(|name| queue_id(planner.plan(&declare_queue(vhost, name, &[]))).shard(3));
    assert_eq!(shards, [0, 1, 2, 0]);
    let owner = connection(2, 0);
    let private = |owner| with_flags(declare_queue(vhost, "private", &[]), (true, false, Some(owner)));
    let id = queue_id(planner.plan(&private(owner)));
    assert_eq!(id.shard(3), 2);
    assert_refused(planner.plan(&private(connection(2, 1))), ReplyCode::ResourceLocked, "exclusive access");
    planner.plan(&Request::ConnectionGone(owner)).unwrap();
    assert!(planner.topology().queue_by_id(id).is_none());
}

#[test]
fn invalid_arguments_are_refused_by_name() {
    let (mut planner, vhost) = start();
    let long = "x".repeat(256);
    let cases: [(&str, &str, Value); 16] = [
        ("classic", "x-message-ttl", (-1).into()),
        ("classic", "x-message-ttl", Value::F64(1.5)),
        ("classic", "x-expires", 0.into()),
        ("classic", "x-max-priority", 256.into()),
        ("classic", "x-overflow", "spill".into()),
        ("classic", "x-dead-letter-exchange", long.as_str().into()),
        ("classic", "x-dead-letter-routing-key", "alone".into()),
        ("classic", "x-single-active-consumer", 1.into()),
        ("classic", "x-delayed-retry-max", 5.into()),
        ("classic", "x-delayed-retry-multiplier", Value::F64(f64::NAN)),
        ("classic", "x-cache-size", 0.into()),
        ("classic", "x-max-age", "1D".into()),
        ("quorum", "x-max-priority", 5.into()),
        ("stream", "x-message-ttl", 5.into()),
        ("stream", "x-max-age", "7 days".into()),
        ("round", "x-queue-type", "round".into()),
    ];
    for (kind, name, value) in cases {
        let request = declare_queue(vhost, "q", &[("x-queue-type", kind.into()), (name, value)]);
        assert_refused(
            planner.plan(&request),
            ReplyCode::PreconditionFailed,
            &format!("invalid arg '{name}'"),
        );
    }
    assert_eq!(planner.topology().queues().len(), 0);
}

#[test]
fn a_redeclare_compares_known_arguments_whatever_their_width() {
    let (mut planner, vhost) = start();
    planner.plan(&declare_queue(vhost, "q\r\n", &[("x-max-length", Value::I32(7))])).unwrap();
    let again = |arguments| planner.topology().answer_locally(&declare_queue(vhost, "q", arguments)).unwrap();
    let alike =
        [("x-max-length", Value::U8(7)), ("x-queue-type", "classic".into()), ("colour", "red".into())];
    assert!(matches!(again(&alike), Ok(Reply::Queue { created: false, .. })));
    assert_eq!(
        again(&[]).unwrap_err().text,
        "inequivalent arg 'x-max-length' for queue 'q' in vhost '/': received none but current is the value '7' of \
         type 'signedint'"
    );
    assert_refused(
        again(&[("x-max-length", Value::U8(8))]),
        ReplyCode::PreconditionFailed,
        "'8' but current is '7'",
    );
}

#[test]
fn the_default_queue_type_spares_queues_that_could_not_have_it() {
    let (mut planner, vhost) = start();
    let details = VhostDetails { default_queue_kind: Some(QueueKind::Quorum), ..VhostDetails::default() };
    planner.put_vhost("/", details).unwrap();
    let cases = [
        ("plain", (true, false, None), QueueKind::Quorum),
        ("transient", (false, false, None), QueueKind::Classic),
        ("auto-delete", (true, true, None), QueueKind::Classic),
        ("exclusive", (true, false, Some(connection(0, 0))), QueueKind::Classic),
        ("", (true, false, None), QueueKind::Classic),
    ];
    for (name, flags, kind) in cases {
        let id = queue_id(planner.plan(&with_flags(declare_queue(vhost, name, &[]), flags)));
        assert_eq!(planner.topology().queue_by_id(id).unwrap().kind, kind, "{name}");
    }
}

#[test]
fn auto_delete_exchanges_go_in_a_chain_with_their_hidden_queues() {
    let (mut planner, vhost) = start();
    let before = everything(planner.topology());
    let queue = queue_id(planner.plan(&declare_queue(vhost, "q", &[])));
    let mut destination = (String::from("q"), false);
    for number in 0..5000 {
        let name = number.to_string();
        let exchange = declare_exchange(vhost, &name, DELAYED_KIND, &[("x-delayed-type", "fanout".into())]);
        planner.plan(&with_flags(exchange, (true, true, None))).unwrap();
        planner.plan(&Request::Bind(bind(vhost, &name, &destination.0, destination.1, ""))).unwrap();
        destination = (name, true);
    }
    assert_eq!(route(&planner, vhost, "4999", &[b""], &[]), [queue]);
    planner.plan(&Request::DeleteQueue { id: queue }).unwrap();
    assert_eq!(everything(planner.topology()), before);
}

#[test]
fn routing_follows_alternates_and_cycles_and_holds_delayed_messages() {
    let (mut planner, vhost) = start();
    let [bound, rest] =
        ["bound", "rest"].map(|name| queue_id(planner.plan(&declare_queue(vhost, name, &[]))));
    let arguments = [("x-delayed-type", "direct".into()), ("alternate-exchange", "amq.fanout".into())];
    planner.plan(&declare_exchange(vhost, "x", DELAYED_KIND, &arguments)).unwrap();
    for (source, to, to_exchange) in
        [("x", "bound", false), ("amq.fanout", "rest", false), ("amq.fanout", "x", true)]
    {
        planner.plan(&Request::Bind(bind(vhost, source, to, to_exchange, "known"))).unwrap();
    }
    assert_eq!(route(&planner, vhost, "x", &[b"known", b"known"], &[]), [bound]);
    assert_eq!(route(&planner, vhost, "x", &[b"other"], &[("x-delay", (-5).into())]), [rest]);
    assert_eq!(route(&planner, vhost, "", &[b"rest", b"\xff", b"x", b"bound"], &[]), [bound, rest]);
    let hidden = planner.topology().exchange(vhost, "x").unwrap().delay_queue.unwrap();
    assert_eq!(route(&planner, vhost, "x", &[b"known"], &[("x-delay", "100".into())]), [hidden]);
    let mut routes = Routes::default();
    planner.topology().route_due(hidden, &[b"known"], &Properties::default(), &mut routes);
    assert_eq!(routes.queues, [bound]);
}

#[test]
fn policies_merge_as_in_rabbitmq_and_reach_live_queues() {
    let (mut planner, vhost) = start();
    let arguments =
        [("x-max-length", 10.into()), ("x-message-ttl", 10.into()), ("x-dead-letter-exchange", "own".into())];
    let id = queue_id(planner.plan(&declare_queue(vhost, "q", &arguments)));
    let declared = settings(&planner, id).clone();
    let high =
        [("max-length", 5.into()), ("dead-letter-exchange", "other".into()), ("delivery-limit", (-1).into())];
    let policies = vec![
        policy(vhost, PolicyClass::User, "low", 0, &[("expires", 1.into())]),
        policy(vhost, PolicyClass::User, "high", 1, &high),
        policy(vhost, PolicyClass::User, "streams only", 2, &[("max-age", "1D".into())]),
        policy(
            vhost,
            PolicyClass::Operator,
            "cap",
            0,
            &[("message-ttl", 20.into()), ("delivery-limit", 3.into())],
        ),
    ];
    planner.put_policies(policies.clone()).unwrap();
    let expected =
        QueueSettings { max_length: Some(5), delivery_limit: DeliveryLimit::Limit(3), ..declared.clone() };
    assert_eq!(settings(&planner, id), &expected);
    policies.iter().for_each(|policy| planner.delete_policy(vhost, policy.class, &policy.name).unwrap());
    assert_eq!(settings(&planner, id), &declared);
    for (class, key) in [(PolicyClass::User, "max-lenght"), (PolicyClass::Operator, "dead-letter-exchange")] {
        let refused = planner.put_policies(vec![policy(vhost, class, "bad", 0, &[(key, "x".into())])]);
        assert_refused(refused, ReplyCode::PreconditionFailed, key);
    }
}

#[test]
fn after_a_live_change_old_and_new_declarations_both_work() {
    let (mut planner, vhost) = start();
    let id = queue_id(planner.plan(&declare_queue(vhost, "q", &[("x-message-ttl", 9.into())])));
    for limit in 1..=30 {
        let changes = table(&[("x-max-length", limit.into()), ("x-message-ttl", Value::Void)]);
        planner.set_queue_arguments(id, &changes).unwrap();
    }
    assert_eq!(settings(&planner, id), &QueueSettings { max_length: Some(30), ..QueueSettings::default() });
    for (name, value, works) in [
        ("x-message-ttl", 9, true),
        ("x-max-length", 29, true),
        ("x-max-length", 30, true),
        ("x-max-length", 31, false),
    ] {
        assert_eq!(planner.plan(&declare_queue(vhost, "q", &[(name, value.into())])).is_ok(), works);
    }
    let fixed = planner.set_queue_arguments(id, &table(&[("x-max-priority", 2.into())]));
    assert_refused(fixed, ReplyCode::PreconditionFailed, "x-max-priority");
}

#[test]
fn retry_pauses_grow_to_their_maximum() {
    let retry = Retry { on: RetryOn::All, min_ms: 100, max_ms: 500, multiplier: Some(3.0) };
    let pauses =
        |retry: Retry| [1, 2, 3, u32::MAX].map(|count| retry.pause_ms(count, Returned::Rejected).unwrap());
    assert_eq!(pauses(retry), [100, 300, 500, 500]);
    assert_eq!(pauses(Retry { multiplier: None, ..retry }), [100, 200, 300, 500]);
    let waits = |on| {
        [Returned::Nacked, Returned::Rejected, Returned::ChannelLost]
            .map(|how| Retry { on, ..retry }.pause_ms(1, how).is_some())
    };
    assert_eq!(
        [waits(RetryOn::Failed), waits(RetryOn::Returned)],
        [[false, true, true], [true, false, false]]
    );
}

#[test]
fn a_hash_from_rabbitmq_works_and_guest_only_from_loopback() {
    let bytes = BASE64_STANDARD.decode("hJK2UzPz/C+x3BcnbxzqSx5qsyz2LQsIPdbx/0ovVI84SGVM").unwrap();
    let hash = PasswordHash { algorithm: HashAlgorithm::Sha256, bytes };
    assert!(hash.matches(b"teal-anchor-7391") && !hash.matches(b"teal-anchor-7392"));
    assert!(PasswordHash::new(HashAlgorithm::Sha512, "secret").matches(b"secret"));
    assert!(
        !PasswordHash::default().matches(b"") && !PasswordHash::new(HashAlgorithm::Sha256, "").matches(b"")
    );
    let (planner, _) = start();
    assert!(planner.topology().authenticate("guest", b"guest", true).is_ok());
    assert_refused(
        planner.topology().authenticate("guest", b"guest", false),
        ReplyCode::AccessRefused,
        "localhost",
    );
}

#[test]
fn patterns_look_around_and_give_up_past_the_step_limit() {
    let pattern = Pattern::permission("^(?!amq\\.).*").unwrap();
    assert!(pattern.matches("orders") && !pattern.matches("amq.topic"));
    assert!(!Pattern::permission("").unwrap().matches("orders"));
    assert!(!Pattern::permission(r"^(a|a?)+(?!a)\1b").unwrap().matches(&"a".repeat(255)));
    let own = Pattern::topic_permission("^{username}\\.", "a.b", "/").unwrap();
    assert!(own.matches("a.b.c") && !own.matches("axb.c"));
}

#[test]
fn connections_are_counted_against_a_limit_that_is_set_later() {
    let (mut planner, vhost) = start();
    let admit = |slot| Request::Admit { vhost, user: "guest".into(), connection: connection(0, slot) };
    planner.plan(&admit(0)).unwrap();
    planner
        .put_vhost("/", VhostDetails { max_connections: Some(Some(1)), ..VhostDetails::default() })
        .unwrap();
    assert_refused(planner.plan(&admit(1)), ReplyCode::NotAllowed, "connection limit (1) is reached");
    planner.plan(&Request::ConnectionGone(connection(0, 1))).unwrap();
    assert!(planner.plan(&admit(1)).is_err());
    planner.plan(&Request::ConnectionGone(connection(0, 0))).unwrap();
    assert!(planner.plan(&admit(1)).is_ok());
}

fn random_change(planner: &mut Planner, random: &mut fastrand::Rng) -> Result<(), Refusal> {
    let vhost = planner.put_vhost(["/", "other"][random.usize(..2)], VhostDetails::default())?;
    let [one, two] = [(); 2].map(|()| ["a", "b", "c"][random.usize(..3)]);
    let flags = (random.bool(), random.bool(), (random.u8(..4) == 0).then_some(connection(1, 0)));
    let kind = ["direct", "topic", "x-consistent-hash", DELAYED_KIND][random.usize(..4)];
    let request = match random.u8(..24) {
        0 => return planner.delete_vhost(vhost),
        1 => {
            return planner.put_policies(vec![policy(
                vhost,
                PolicyClass::User,
                one,
                0,
                &[("expires", 5.into())],
            )]);
        }
        2 => return planner.delete_policy(vhost, PolicyClass::User, one),
        3 => return planner.put_user(User { name: one.into(), ..User::default() }),
        4 => return planner.delete_user(one),
        5 => return planner.put_permission(vhost, one, [".*"; 3]),
        6 => return planner.put_topic_permission(vhost, one, two, [".*"; 2]),
        7 => Request::ConnectionGone(connection(1, 0)),
        8 => Request::DeleteExchange { vhost, name: one.into(), if_unused: random.bool() },
        9 => Request::DeleteQueue { id: planner.topology().find_queue(vhost, one, None)?.id },
        10..13 => with_flags(declare_queue(vhost, one, &[]), flags),
        13..16 => {
            with_flags(declare_exchange(vhost, one, kind, &[("x-delayed-type", "fanout".into())]), flags)
        }
        16..18 => Request::Unbind(bind(vhost, one, two, random.bool(), "1")),
        _ => Request::Bind(bind(vhost, one, two, random.bool(), "1")),
    };
    planner.plan(&request).map(drop)
}

#[test]
fn a_copy_follows_the_planner_and_a_roll_back_leaves_no_trace() {
    let (mut planner, _) = start();
    let (mut copy, mut random) = (Topology::default(), fastrand::Rng::with_seed(7));
    for _ in 0..400 {
        planner.take_changes().iter().for_each(|change| copy.apply(change));
        assert_eq!(everything(&copy), everything(planner.topology()));
        (0..10).for_each(|_| _ = random_change(&mut planner, &mut random));
        if random.bool() {
            planner.roll_back(0);
        }
    }
}

#[test]
fn a_pattern_that_is_costly_to_compile_is_refused() {
    let lookarounds = (60..76).map(|count| format!(r"(?=\w{{{count}}}\d+)")).collect();
    for (source, cause) in [
        (r"(a\g<1>?\g<1>?)".into(), "subroutine"),
        (r"(?<name>a\g<name>?)".into(), "subroutine"),
        (r"\w".repeat(513), "character classes"),
        (lookarounds, "invalid_regexp"),
    ] {
        assert_refused(Pattern::new(&source), ReplyCode::PreconditionFailed, cause);
    }
    for usual in [r"^\w{1,64}$", r"^(?!amq\.)[\w.-]+(?<!\.dlq)$", r"\b(?<twice>\w)\k<twice>", r"(a)\1"] {
        assert!(Pattern::new(usual).unwrap().matches("aa"), "{usual}");
    }
}

#[test]
fn a_queue_keeps_its_policy_and_one_that_is_too_slow_is_refused() {
    let (mut planner, vhost) = start();
    let id = queue_id(planner.plan(&declare_queue(vhost, &"a".repeat(255), &[])));
    let held = |planner: &Planner| {
        planner.topology().queue_by_id(id).unwrap().policies.user.as_ref().unwrap().name.to_string()
    };
    let put = |planner: &mut Planner, name, priority, pattern| {
        let policy = policy(vhost, PolicyClass::User, name, priority, &[("max-length", Value::I64(1))]);
        planner.put_policies(vec![Policy { pattern: Pattern::new(pattern).unwrap(), ..policy }])
    };
    put(&mut planner, "low", 1, "a").unwrap();
    put(&mut planner, "high", 2, "a").unwrap();
    assert_eq!(held(&planner), "high");
    put(&mut planner, "high", 2, "b").unwrap();
    assert_eq!(held(&planner), "low");
    assert_refused(
        put(&mut planner, "slow", 3, r"^(a|aa|a)*(?=b)\1"),
        ReplyCode::PreconditionFailed,
        "too long",
    );
    assert_eq!(planner.topology().vhost("/").unwrap().policies.all(PolicyClass::User).len(), 2);
}

#[test]
fn a_policy_that_is_slow_on_many_names_is_refused() {
    let (mut planner, vhost) = start();
    let put = |planner: &mut Planner, priority| {
        let policy = policy(vhost, PolicyClass::User, "slow", priority, &[("max-length", Value::I64(1))]);
        planner.put_policies(vec![Policy { pattern: Pattern::new(r"^(a|a)*(?=b)\1").unwrap(), ..policy }])
    };
    for number in 0..=limits::SLOW_MATCHES {
        planner.plan(&declare_queue(vhost, &format!("{}{number}", "a".repeat(12)), &[])).unwrap();
    }
    assert_refused(put(&mut planner, 1), ReplyCode::PreconditionFailed, "too long");
    let id = planner.topology().queues().next().unwrap().id;
    planner.plan(&Request::DeleteQueue { id }).unwrap();
    put(&mut planner, 2).unwrap();
}

#[test]
fn a_new_name_on_which_policies_are_slow_is_refused() {
    let (mut planner, vhost) = start();
    let put = |planner: &mut Planner, number: usize| {
        let policy =
            policy(vhost, PolicyClass::Operator, &number.to_string(), 0, &[("max-length", Value::I64(1))]);
        planner
            .put_policies(vec![Policy { pattern: Pattern::new(r"^(a|a)*(?=b)\1").unwrap(), ..policy }])
            .unwrap()
    };
    let refused = |outcome: Outcome| assert_refused(outcome, ReplyCode::PreconditionFailed, "too long");
    put(&mut planner, 0);
    refused(planner.plan(&declare_queue(vhost, &"a".repeat(30), &[])));
    refused(planner.plan(&declare_exchange(vhost, &"a".repeat(30), "fanout", &[])));
    (1..limits::SLOW_MATCHES_OF_A_NAME).for_each(|number| put(&mut planner, number));
    planner.plan(&declare_queue(vhost, &("a".repeat(12) + "1"), &[])).unwrap();
    put(&mut planner, limits::SLOW_MATCHES_OF_A_NAME);
    refused(planner.plan(&declare_queue(vhost, &("a".repeat(12) + "2"), &[])));
    planner.plan(&declare_queue(vhost, "orders", &[])).unwrap();
}

#[test]
fn global_parameters_are_limited_in_number_and_size() {
    let (mut planner, _) = start();
    (0..limits::PARAMETERS).for_each(|number| planner.put_parameter(&number.to_string(), "1").unwrap());
    planner.put_parameter("0", "2").unwrap();
    assert_refused(planner.put_parameter("more", "1"), ReplyCode::PreconditionFailed, "1000 global");
    let large = "1".repeat(limits::TOTAL_PARAMETER_BYTES);
    assert_refused(planner.put_parameter("0", &large), ReplyCode::PreconditionFailed, "bytes of global");
}

#[test]
fn declares_go_on_once_memory_is_no_longer_low() {
    let mut planner = Planner::new(1);
    let request = declare_queue(planner.first_start(&FirstStart::default()).unwrap(), "q", &[]);
    planner.set_memory_low(true);
    assert_refused(planner.plan(&request), ReplyCode::ResourceError, "low on memory");
    planner.set_memory_low(false);
    planner.plan(&request).unwrap();
}

#[test]
fn policies_are_limited_in_memory_and_stop_growing_in_an_alarm() {
    let (mut planner, vhost) = start();
    let (heavy, long) = (Pattern::new(r"\w{60}").unwrap(), "1".repeat(limits::ARGUMENT_BYTES));
    let light =
        |name: &str, length| policy(vhost, PolicyClass::User, name, 0, &[("max-length", Value::I64(length))]);
    let put = |planner: &mut Planner, name: &str| {
        planner.put_policies(vec![Policy { pattern: heavy.clone(), ..light(name, 1) }])
    };
    let wordy = policy(vhost, PolicyClass::User, "p", 0, &[("target-group-size", long.as_str().into())]);
    assert_refused(planner.put_policies(vec![wordy]), ReplyCode::PreconditionFailed, "at most 65536");

    let refused = (0..200).find_map(|number| put(&mut planner, &number.to_string()).err());
    assert!(refused.unwrap().text.contains("bytes of policies"));
    planner.set_memory_low(true);
    planner.put_policies(vec![light("0", 2)]).unwrap();
    assert_refused(put(&mut planner, "0"), ReplyCode::ResourceError, "low on memory");
    assert_refused(planner.put_policies(vec![light("new", 1)]), ReplyCode::ResourceError, "low on memory");
    planner.set_memory_low(false);
    put(&mut planner, "0").unwrap();
}

#[test]
fn an_explanation_is_limited_in_exchanges_and_in_what_it_tells() {
    let (mut planner, vhost) = start();
    let (padding, link) = ("p".repeat(60_000), |planner: &mut Planner, name: &str| {
        planner.plan(&declare_exchange(vhost, name, "fanout", &[])).unwrap();
        planner.plan(&Request::Bind(bind(vhost, "amq.fanout", name, true, ""))).unwrap();
    });
    (1..1000).for_each(|number| link(&mut planner, &number.to_string()));
    planner.plan(&declare_queue(vhost, "q", &[])).unwrap();
    for number in 0..100 {
        let arguments = table(&[("padding", padding.as_str().into())]);
        let request = BindingRequest { arguments, ..bind(vhost, "1", "q", false, &number.to_string()) };
        planner.plan(&Request::Bind(request)).unwrap();
    }
    let told = |planner: &Planner| {
        let first = planner.topology().exchange(vhost, "amq.fanout").unwrap();
        Ok(planner.topology().explain(first, &[b""], &Properties::default())?.visits[1].matched.len())
    };
    assert!(matches!(told(&planner), Ok(60..70)));
    link(&mut planner, "one more");
    assert_refused(told(&planner), ReplyCode::PreconditionFailed, "1000 exchanges");
}
