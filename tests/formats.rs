//! A ledger that any release has written opens whole. The fixtures are frozen: never edit them.

use std::fs::{self, File};
use std::path::Path;
use std::time::SystemTime;

use serde_json::{Value, json};

use crate::ledger::lock;
use crate::support::Host;

const FROZEN_BOOT: &str = "00000000-0000-0000-0000-000000000000";

/// Brings a frozen ledger to life, as ours and of this boot. Its records live while the files are open.
fn revive(host: &Host, fixture: &str) -> Vec<File> {
    let boot = fs::read_to_string("/proc/sys/kernel/random/boot_id").unwrap();
    let uid = nix::unistd::geteuid().as_raw();
    let mut files = Vec::new();
    for folder in ["", "queue"] {
        let (from, to) = (
            Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/fixtures").join(fixture).join(folder),
            host.path("ledger").join(folder),
        );
        fs::create_dir_all(&to).unwrap();
        for entry in
            from.read_dir().unwrap().flatten().filter(|entry| entry.path().is_file() && entry.file_name() != "lock")
        {
            let name = entry
                .file_name()
                .into_string()
                .unwrap()
                .replace("-00000000-", &format!("-{uid:08x}-"))
                .replace("turns-0", &format!("turns-{uid}"));
            let mut content = fs::read_to_string(entry.path()).unwrap().replace(FROZEN_BOOT, boot.trim());
            if name.starts_with("turns") {
                // Takes 5,020 s off their times, since this machine may not have been up for that long.
                content = content.replace(":502", ":");
            }
            fs::write(to.join(&name), content).unwrap();
            files.push(File::options().write(true).open(to.join(name)).unwrap());
        }
    }
    files.iter().for_each(lock);
    files
}

fn columns(rows: &Value, keys: &[&str]) -> Value {
    rows.as_array().unwrap().iter().map(|row| keys.iter().map(|&key| row[key].clone()).collect::<Value>()).collect()
}

#[test]
fn format_1_opens_whole() {
    let host = Host::with_gpus(["24G"; 4]).instant();
    let files = revive(&host, "ledger-1");
    assert_eq!(host.available(), [24096 - 10240, 24096 - 8192, 24096 - 2048, 0]);

    files.iter().for_each(|file| file.set_modified(SystemTime::now()).unwrap());
    let status = host.status();
    let expected = json!([
        ["outer", "job", 10240, false, false],
        ["sleep", "job", 4096, false, false],
        ["hold", "reservation", 8192, false, true],
        ["pick", "pick", 2048, false, false],
        ["sleep", "job", 24096, true, false],
    ]);
    assert_eq!(columns(&status["claims"], &["name", "kind", "memory_mib", "exclusive", "keep_warm"]), expected);
    assert_eq!(status["claims"][1]["parent"], status["claims"][0]["id"]);
    assert_eq!(columns(&status["queue"], &["name", "suspended"]), json!([["big", false]]));
    assert!(status["queue"][0]["reason"].as_str().unwrap().starts_with("1 of 2 GPUs ready"), "{status:#}");

    let turns = host.path(&format!("ledger/turns-{}", nix::unistd::geteuid()));
    let read =
        || serde_json::from_slice::<Value>(&fs::read(&turns).unwrap()).unwrap()["turns"].as_array().unwrap().clone();
    let before = read();
    host.run("gpurun --only 2 -m 1G true").succeeds();
    assert_eq!(read()[1..], before);
}

#[test]
fn a_waiter_of_a_later_format_is_taken_at_its_word_and_not_judged() {
    let host = Host::with_gpus(["24G"; 2]).instant();
    host.run("gpurun status").succeeds();
    let boot = fs::read_to_string("/proc/sys/kernel/random/boot_id").unwrap();
    let record = json!({"format": 2, "boot": boot.trim(), "allowed": [host.uuid(0), host.uuid(1)], "closes": [host.uuid(0)], "request": {"count": "most"}});
    let path = host.path(&format!(
        "ledger/queue/{0:016x}-{0:016x}-{1:08x}-{0:08x}-{0:016x}",
        1,
        nix::unistd::geteuid().as_raw()
    ));
    fs::write(&path, record.to_string()).unwrap();
    let file = File::options().write(true).open(path).unwrap();
    lock(&file);
    assert_eq!(host.chosen("-n 1..2"), Some(vec![1]));
}

#[test]
fn history_format_1_opens_whole() {
    let host = Host::with_gpus(["24G"]).instant();
    let copy = format!("mkdir state; cp -r '{}/tests/fixtures/history-1' state/gpurun", env!("CARGO_MANIFEST_DIR"));
    // The job that has not ended becomes one of this machine, from before a reboot.
    host.run(&format!("{copy}; sed -i \"s/frozen/$(uname -n)/\" state/gpurun/active/*")).succeeds();
    let expected = json!([
        ["lr", 60, 3600, 10240, 7310, 0, "exit"],
        ["eval.py", 60, 3660, 10240, null, null, "exit"],
        ["lr", 60, 3720, 10240, 9900, 139, "signal"],
        ["long", 60, 3780, 10240, null, 143, "max-time"],
        ["lr", 3899, null, null, null, 143, "cancel"],
        ["lr", 3960, null, 10240, null, null, "lost"],
    ]);
    assert_eq!(
        host.history_of(&["name", "waited_s", "ran_s", "memory_mib", "peak_mib", "status", "ended_by"]),
        expected
    );
    let first = json!([
        "1a00000000000001",
        ["python", "train.py", "--lr", "1e-2"],
        "/home/ada/project",
        "frozen",
        ["GPU-c4001111-5bd9-8aa3-535a-c7cf37e61900"],
        "2026-03-01T09:01:00Z",
        "/home/ada/.local/state/gpurun/logs/lr-1a00000000000001.log",
    ]);
    assert_eq!(host.history_of(&["id", "command", "folder", "host", "gpus", "started", "log"])[0], first);
    assert_eq!(host.history()[1]["command"][2], "caf\u{fffd}");
}
