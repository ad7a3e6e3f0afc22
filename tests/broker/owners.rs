//! Whose data folder a broker takes. Only root can act as other users, so for anybody else these tests do nothing.

use std::process::Command;

use crate::support::{Launch, run, succeeded};

const ROOT: &str = ":";
const SERVICE: &str = "exec setpriv --reuid 5672 --regid 5672 --groups 2000 \"$@\"";
const OTHER: &str = "exec setpriv --reuid 5673 --regid 5673 --groups 2000 \"$@\"";

fn shell(launch: &Launch, script: &str) -> String {
    succeeded(run(Command::new("sh").args(["-ec", script]).current_dir(launch.path("")), ""))
}

fn prepare(script: &str) -> Option<Launch> {
    let launch = rustix::process::geteuid().is_root().then(|| Launch::new(1))?;
    shell(&launch, &format!("chmod 755 .; mkdir data; {script}"));
    Some(launch)
}

fn serve_as(user: &'static str, mut launch: Launch) -> Launch {
    launch.limits = user;
    launch.start().stop()
}

#[track_caller]
fn assert_refused(user: &'static str, launch: &mut Launch, expected: &str) {
    let listing = "ls -lRa --full-time data/. | grep -v ' \\.\\.$'";
    let before = shell(launch, listing);
    launch.limits = user;
    let output = run(&mut launch.serve(), "");
    let said = String::from_utf8(output.stderr).unwrap();
    assert!(!output.status.success() && said.contains(expected) && said.contains("chown -R"), "{said}");
    assert_eq!(shell(launch, listing), before);
}

#[test]
fn another_users_folder_is_refused_untouched_and_root_may_still_check_it() {
    let Some(mut launch) = prepare("chown 5672:2000 data; chmod 770 data") else { return };
    for _ in ["empty", "in use before"] {
        assert_refused(OTHER, &mut launch, r#""data" belongs to user 5672, and this is user 5673"#);
        assert_refused(ROOT, &mut launch, r#""data" belongs to user 5672, and this is user 0"#);
        launch = serve_as(SERVICE, launch);
    }
    launch.limits = ROOT;
    succeeded(run(launch.leveret().arg("check"), ""));
    shell(&launch, "chown 0 data/messages/*.generation");
    assert_refused(SERVICE, &mut launch, r#".generation" belongs to user 0"#);
}

#[test]
fn a_volume_of_roots_serves_the_user_whom_it_is_open_to() {
    for opening in ["chmod 777 data", "chgrp 2000 data; chmod 2770 data"] {
        let Some(launch) = prepare(&format!("mkdir -m 700 data/lost+found; {opening}")) else { return };
        let launch = serve_as(SERVICE, launch);
        shell(&launch, "mkdir -m 700 data/messages/lost+found");
        let mut launch = serve_as(SERVICE, launch);
        for user in [ROOT, OTHER] {
            assert_refused(user, &mut launch, r#""data/format" belongs to user 5672"#);
        }
        // As fsGroup does at each mount, after which the pod's user may be another.
        shell(&launch, "chgrp -R 2000 data; chmod -R g+rwX data");
        serve_as(OTHER, launch);
    }
}
