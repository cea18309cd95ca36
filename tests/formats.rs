//! A ledger that any release has written opens whole. The fixtures are frozen: never edit them.

use std::fs::{self, File};
use std::mem::discriminant;
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use nix::fcntl::{FcntlArg, fcntl};
use serde_json::{Value, json};

use crate::ledger::lock;
use crate::support::{Host, Job};

const FROZEN_BOOT: &str = "00000000-0000-0000-0000-000000000000";

fn fixture(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/fixtures").join(name)
}

fn records(folder: &Path) -> impl Iterator<Item = PathBuf> + use<> {
    let paths = folder.read_dir().unwrap().map(|entry| entry.unwrap().path());
    paths.filter(|path| path.is_file() && !path.ends_with("lock"))
}

/// Brings a frozen ledger to life, as ours and of this boot. Its records live while the files are open.
fn revive(host: &Host, name: &str) -> Vec<File> {
    let boot = fs::read_to_string("/proc/sys/kernel/random/boot_id").unwrap();
    let uid = nix::unistd::geteuid().as_raw();
    let locks = fs::read_to_string(fixture(&format!("{name}.locks"))).unwrap_or_default();
    fs::create_dir_all(host.path("ledger/queue")).unwrap();
    let mut files = Vec::new();
    for path in records(&fixture(name)).chain(records(&fixture(name).join("queue"))) {
        let frozen = path.strip_prefix(fixture(name)).unwrap().to_str().unwrap();
        let ours = frozen.replace("-00000000-", &format!("-{uid:08x}-")).replace("turns-0", &format!("turns-{uid}"));
        let ours = ours.replace("er-0-", &format!("er-{uid}-"));
        // Its processes become another PID namespace's, so that only the locks speak for them.
        let content = fs::read_to_string(&path).unwrap().replace(FROZEN_BOOT, boot.trim()).replace(":4026531836", ":1");
        // Takes 5,020 s off the turns' times, since this machine may not have been up for that long.
        let content = if ours.starts_with("turns") { content.replace(":502", ":") } else { content };
        let path = host.path("ledger").join(ours);
        fs::write(&path, content).unwrap();
        let file = File::options().write(true).open(path).unwrap();
        lock(&file);
        for range in locks.lines().filter_map(|line| line.strip_prefix(frozen)) {
            let (start, len) = range.trim().split_once(' ').unwrap();
            let (l_start, l_len) = (start.parse().unwrap(), len.parse().unwrap());
            let range = libc::flock { l_type: libc::F_WRLCK as i16, l_whence: 0, l_start, l_len, l_pid: 0 };
            fcntl(&file, FcntlArg::F_SETLK(&range)).unwrap();
        }
        files.push(file);
    }
    files
}

/// Runs `check` while the waiters and what they have gathered show signs of life.
fn while_awake(files: &[File], check: impl FnOnce() + Send) {
    std::thread::scope(|scope| {
        let check = scope.spawn(check);
        while !check.is_finished() {
            files.iter().for_each(|file| file.set_modified(SystemTime::now()).unwrap());
            std::thread::sleep(Duration::from_millis(50));
        }
    });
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
    // Its --max-util waits for the claims to be a minute old, which goes by how long this machine has been up.
    let has_settled = status["claims"][2]["age_s"].as_u64() >= Some(60);
    let reason = if has_settled { "its turn has come" } else { "1 of 2 GPUs ready" };
    assert!(status["queue"][0]["reason"].as_str().unwrap().starts_with(reason), "{status:#}");

    let turns = host.path(&format!("ledger/turns-{}", nix::unistd::geteuid()));
    let read =
        || serde_json::from_slice::<Value>(&fs::read(&turns).unwrap()).unwrap()["turns"].as_array().unwrap().clone();
    let before = read();
    host.run("gpurun --only 2 -m 1G true").succeeds();
    assert_eq!(read()[1..], before);
}

#[test]
fn a_ledger_of_0_2_0_opens_whole_with_the_memory_that_it_holds() {
    let host = Host::with_gpus(["24G"; 6]).instant();
    // What its keepers held, which the driver lists with no process.
    host.sim(&format!("set 1 ghost={}", 7674 + 5600));
    host.sim("set 4 ghost=23072");
    while_awake(&revive(&host, "ledger-1-0.2.0"), || {
        // These are the figures that 0.2.0 gave, but for 16 MiB and 8 MiB that its jobs' contexts took.
        assert_eq!(host.available(), [13856, 9744 + 16, 4640 + 8, 0, 0, 17952]);
        let status = host.status();
        // Its keepers told of their peaks and guards by locks, which are no longer read.
        let expected = json!([
            ["outer", "job", 10240, 0, false, null, null],
            ["step", "job", 10240, 0, false, null, null],
            ["hold", "reservation", 8192, 7674, false, null, null],
            ["floor", "job", 6144, 5600, false, null, "7"],
            ["gpusim", "pick", 3064, 0, false, null, null],
            ["ranks", "job", 8192, 0, false, null, null],
            ["ranks", "job", 8192, 0, false, null, null],
            ["prepare", "job", 24096, 0, false, null, null],
            ["gatherer", "gathering", 24096, 23072, false, null, null],
            ["overtaker", "job", 6144, 0, false, null, null],
        ]);
        let keys = ["name", "kind", "memory_mib", "held_mib", "guarded", "peak_mib", "slurm_job"];
        assert_eq!(columns(&status["claims"], &keys), expected);
        assert_eq!(status["claims"][1]["parent"], status["claims"][0]["id"]);
        assert!(status["claims"][0]["ends_in_s"].as_u64() > Some(9000 * 86400));
        let reasons = columns(&status["queue"], &["reason"]);
        assert_eq!(reasons, json!(vec![["asked for by another version of gpurun"]; 8]));

        assert_eq!(host.chosen("--only 0 -m 13G"), Some(vec![0]));
        host.run("gpurun --no-wait --only 1 -m 10G true").fails(124, "hold");
        assert_eq!(status["gpus"][5]["kept_for"], "3cd7d87a8184c108");
    });
}

#[test]
fn a_ledger_of_0_3_0_opens_whole_with_its_paused_jobs_and_its_schedulers_waiters() {
    let host = Host::with_gpus(["24G"; 3]).instant();
    while_awake(&revive(&host, "ledger-1-0.3.0"), || {
        // These are the figures that 0.3.0 gave, but for 8 MiB that each job's context took.
        assert_eq!(host.available(), [7704 + 8, 11800 + 8, 21024]);
        let status = host.status();
        let expected = json!([
            ["notebook", "job", 12288, 8184, null, true],
            ["prepare", "job", null, null, 100, false],
            ["borrower", "job", 16384, 2040, null, false],
            ["sleep", "pick", 3072, null, null, false],
        ]);
        assert_eq!(
            columns(&status["claims"], &["name", "kind", "memory_mib", "peak_mib", "ram_mib", "parks"]),
            expected
        );
        let expected = json!([["yielder", "yield", 20480, 10272, true], ["paused", "user", 6144, 4128, false]]);
        assert_eq!(columns(&status["paused"], &["name", "why", "memory_mib", "ram_mib", "yields"]), expected);
        assert_eq!(columns(&status["queue"], &["name"]), json!([["waiter"], ["table"]]));
    });
}

/// Every field of `frozen` must be in `ours`, with the same type. `null` stands for an option that is not set.
fn assert_has_fields(ours: &Value, frozen: &Value, path: &str) {
    match (ours, frozen) {
        (_, Value::Null) => {}
        (Value::Object(ours), Value::Object(frozen)) => frozen.iter().for_each(|(key, frozen)| {
            let ours = ours.get(key).unwrap_or_else(|| panic!("no claim has {path}.{key}"));
            assert_has_fields(ours, frozen, &format!("{path}.{key}"));
        }),
        (Value::Array(ours), Value::Array(frozen)) => assert_has_fields(&ours[0], &frozen[0], path),
        (Value::Number(ours), Value::Number(_)) => assert!(ours.is_u64(), "{path} is {ours}"),
        _ => assert_eq!(discriminant(ours), discriminant(frozen), "{path} is {ours}, and was {frozen}"),
    }
}

/// Fills in what `all` lacks from `one`.
fn merge(all: &mut Value, one: &Value) {
    match one {
        Value::Object(fields) => fields.iter().for_each(|(key, field)| merge(&mut all[key], field)),
        Value::Array(items) if all.is_array() => merge(&mut all[0], &items[0]),
        _ if all.is_null() => *all = one.clone(),
        _ => {}
    }
}

fn claims_in(ledger: &Path) -> Vec<Value> {
    let claims = records(ledger).filter(|path| path.file_name().unwrap().to_str().unwrap().starts_with("claim-"));
    claims.map(|path| serde_json::from_slice(&fs::read(path).unwrap()).unwrap()).collect()
}

#[test]
fn our_claims_have_every_field_of_the_frozen_ones_so_that_those_releases_count_them() {
    let host = Host::with_gpus(["24G"]).instant();
    let _job = host.launch("-m 4G --name outer --max-time 1h --hold gpurun").until_running();
    let _hold = host.start("SLURM_JOB_ID=7 gpurun hold --only 0 -m 2G --for 1h --for-job big").until_says("holding");
    let notebook = host.stranger(0, "use=1G");
    host.run(&format!("gpurun pick -m 2G --pid {}", notebook.pid())).succeeds();
    let job = format!("OMPI_COMM_WORLD_LOCAL_SIZE=2 PMIX_NAMESPACE={}", host.path("job").display());
    let rank = |rank| format!("{job} OMPI_COMM_WORLD_LOCAL_RANK={rank} gpurun -m 2G gpusim job say=running wait");
    let _ranks = [0, 1].map(|number| host.start(&rank(number))).map(Job::until_running);

    let (ours, mut all) = (claims_in(&host.path("ledger")), Value::Null);
    ours.iter().for_each(|claim| merge(&mut all, claim));
    for frozen in ["ledger-1", "ledger-1-0.2.0"].into_iter().flat_map(|name| claims_in(&fixture(name))) {
        assert_has_fields(&all, &frozen, "");
    }
    // The first release leaves no field out.
    let first = &claims_in(&fixture("ledger-1"))[0];
    for claim in &ours {
        assert!(first.as_object().unwrap().keys().all(|key| claim.get(key).is_some()), "{claim}");
        assert!(claim["format"] == 1 && ["job", "pick", "reservation"].contains(&claim["kind"].as_str().unwrap()));
    }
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
fn the_stored_jobs_of_0_3_0_run_again_as_they_were_queued() {
    let host = Host::with_gpus(["24G"]).instant();
    host.script("run", "#!/bin/sh\necho \"$1 $RATE $HF_TOKEN $(umask) $(ulimit -n)\" >>ran");
    // They become jobs of this machine and folder, from before a reboot.
    let edit =
        r#"s|/project:/usr/bin:/bin|$PATH|; s|\"/project\"]|\"$SIM\"]|; s|/project|$PWD|g; s|frozen|$(uname -n)|"#;
    let copy = format!("mkdir state; cp -r '{}' state/gpurun", fixture("stored-1").display());
    host.run(&format!("{copy}; find state -type f | xargs sed -i \"{edit}\"; touch mended")).succeeds();

    host.run("HF_TOKEN=new gpurun --rerun --lost").succeeds().says("queued 4 jobs again");
    host.run("gpurun --follow running runs table").succeeds().says("4 jobs: 4 succeeded");
    host.run("HF_TOKEN=new gpurun --rerun failed && gpurun --follow failed").succeeds();
    let ran = fs::read_to_string(host.path("ran")).unwrap();
    let (mut names, settings): (Vec<_>, Vec<_>) = ran.lines().map(|line| line.split_once(' ').unwrap()).unzip();
    // The two share the GPU.
    names[1..3].sort();
    assert_eq!((names, settings), (vec!["running", "one", "two", "table", "failed"], vec!["0.01 new 0027 512"; 5]));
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
