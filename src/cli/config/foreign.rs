//! RabbitMQ's keys that we do not act on. Knowing them tells them from a misspelling.

/// Each entry is a prefix and the endings that it takes. `*` stands for the rest of a key.
const WITHOUT_MEANING: &[(&str, &str)] = &[
    // Clusters, Erlang, RabbitMQ's own storage, and plugins that we lack.
    (
        "",
        "cluster_formation.* cluster_partition_handling cluster_partition_handling.* cluster_keepalive_interval \
         cluster_tags.* node_tags.* net_ticktime distribution.* distributed_cookie nodename erlang.* raft.* \
         sysmon_handler.* metadata_store.* quorum_queue.* classic_queue.* stream.* queue_types.* exchange_types.* \
         delegate_count mirroring_sync_batch_size mirroring_sync_max_throughput queue_master_locator \
         queue_leader_locator hipe_compile mnesia_table_loading_retry_timeout mnesia_table_loading_retry_limit \
         message_store_shutdown_timeout queue_index_embed_msgs_below background_gc_enabled \
         background_gc_target_interval vhost_restart_strategy default_worker_pool_size socket_writer.gc_threshold \
         num_acceptors.tcp num_acceptors.ssl prevent_startup_if_node_was_reset credentials_obfuscation.* \
         mqtt.* web_mqtt.* stomp.* web_stomp.* shovel.* federation.* tracing.* event_exchange.* aws.* \
         message_interceptors.outgoing.* http_dispatch.* management_agent.* auth_cache.* auth_ldap.* auth_http.* auth_oauth2.*",
    ),
    (
        "",
        "collect_statistics collect_statistics_interval deprecated_features.permit.* reverse_dns_lookups \
         product.name product.version motd_file initial_frame_max ssl_handshake_timeout ssl_allow_poodle_attack \
         ssl_cert_login_san_type ssl_cert_login_san_index anonymous_login_user anonymous_login_pass \
         channel_max_per_node consumer_max_per_channel session_max_per_connection link_max_per_session \
         ranch_connection_max vhost_max cluster_exchange_limit cluster_queue_limit runtime_parameters.limits.* \
         default_users.* vm_memory_high_watermark_paging_ratio \
         vm_memory_calculation_strategy memory_monitor_interval \
         definitions.hashing.algorithm definitions.tls.* ssl_options tcp_listen_options",
    ),
    (
        "tcp_listen_options.",
        "buffer delay_send dontroute exit_on_close fd high_msgq_watermark high_watermark low_msgq_watermark \
         low_watermark port priority send_timeout send_timeout_close tos linger.on linger.timeout",
    ),
    (
        "log.",
        "dir file file.* exchange exchange.* journald journald.* syslog syslog.* connection.* channel.* mirroring.* \
         queue.* federation.* upgrade.* ra.* default.rotation.* summarize_process_state error_logger_format_depth \
         console console.stdio console.use_colors console.color_esc_seqs.* console.formatter.*",
    ),
    (
        "management.",
        "http_log_dir http.max_body_size delegate_count db_cache_multiplier cors.* disable_stats \
         enable_queue_totals rates_mode sample_retention_policies.* require_auth_for_api_reference oauth_* \
         listener.server.* listener.ssl_opts listener.ssl_opts.* restrictions.quorum_queue_replica_operations.disabled",
    ),
    ("prometheus.", "filter_aggregated_queue_metrics_pattern"),
    ("management.tcp.", HTTP_TUNING),
    ("management.ssl.", HTTP_TUNING),
    ("prometheus.tcp.", HTTP_TUNING),
    ("prometheus.ssl.", HTTP_TUNING),
    ("ssl_options.", TLS_TUNING),
    ("management.ssl.", TLS_TUNING),
    ("prometheus.ssl.", TLS_TUNING),
];
const HTTP_TUNING: &str =
    "backlog compress idle_timeout inactivity_timeout request_timeout shutdown_timeout max_keepalive";
/// All our ciphers and curves are strong, and rustls never renegotiates.
const TLS_TUNING: &str = "honor_cipher_order honor_ecc_order client_renegotiation secure_renegotiate reuse_sessions \
                          dh dhfile log_alert log_level bypass_pem_cache crl_sources.*";

/// Settings that we can neither honour nor leave aside: the keys, the values that ask nothing of us, and what we lack.
const REFUSED: &[(&str, &[&str], &str)] = &[
    (
        "auth_backends.*",
        &["internal", "rabbit_auth_backend_internal"],
        "Leveret has only its internal users, and no LDAP, OAuth 2 or HTTP backend",
    ),
    (
        "credential_validator.*",
        &["rabbit_credential_validator_accept_everything"],
        "Leveret does not check the strength of passwords",
    ),
    (
        "password_hashing_module",
        &["rabbit_password_hashing_sha256"],
        "Leveret hashes new passwords with SHA-256",
    ),
    ("proxy_protocol", &["false"], "Leveret does not speak the PROXY protocol"),
    ("trust_store.*", &[], "Leveret trusts client certificates by their authority only"),
    ("ssl_options.crl_check", &["false"], "Leveret does not check revocation lists"),
    (
        "ssl_options.password management.ssl.password prometheus.ssl.password",
        &[],
        "Leveret cannot read an encrypted key; decrypt it with `openssl pkey`",
    ),
    (
        "ssl_options.cert ssl_options.key.* ssl_options.psk_identity",
        &[],
        "Leveret reads certificates and keys only from certfile and keyfile",
    ),
    (
        "management.disable_basic_auth management.oauth_enabled",
        &["false"],
        "Leveret's HTTP API has no OAuth 2, and takes passwords",
    ),
    ("management.path_prefix", &["/", ""], "Leveret serves its API and console only at the root"),
    ("management.listener.ssl", &["false"], "use management.ssl.* for HTTPS"),
    (
        "management.csp.policy management.hsts.policy management.headers.* management.login_session_timeout",
        &[],
        "Leveret sets its own security headers and session length",
    ),
    (
        "management.restrictions.operator_policy_changes.disabled",
        &["false"],
        "administrators can always change operator policies",
    ),
    (
        "prometheus.authentication.enabled",
        &["false"],
        "scrape /metrics on the HTTP port, which needs a login",
    ),
    (
        "default_limits.* default_policies.*",
        &[],
        "Leveret puts nothing on a new vhost; give each its limits and operator policies when you make it",
    ),
    (
        "message_interceptors.incoming.*",
        &[],
        "Leveret stamps no time or node on messages, so consumers would get what the publisher wrote",
    ),
    ("definitions.https.url", &[], "Leveret reads definitions only from files"),
];

pub fn matches(pattern: &str, key: &str) -> bool {
    pattern
        .strip_suffix('*')
        .map_or(key == pattern, |prefix| key.len() > prefix.len() && key.starts_with(prefix))
}

/// Ok(true) for a key of RabbitMQ's that we can leave aside, and an error for one that we must not.
pub fn can_ignore(key: &str, value: &str) -> Result<bool, String> {
    match REFUSED.iter().find(|(keys, ..)| keys.split(' ').any(|pattern| matches(pattern, key))) {
        Some((_, harmless, _)) if harmless.iter().any(|it| it.eq_ignore_ascii_case(value)) => Ok(true),
        Some((.., lack)) => Err(format!("this setting cannot be honoured: {lack}")),
        None => Ok(patterns().any(|pattern| matches(&pattern, key))),
    }
}

pub fn patterns() -> impl Iterator<Item = String> {
    let groups = WITHOUT_MEANING.iter().copied().chain(REFUSED.iter().map(|&(keys, ..)| ("", keys)));
    groups.flat_map(|(prefix, endings)| endings.split(' ').map(move |ending| format!("{prefix}{ending}")))
}
