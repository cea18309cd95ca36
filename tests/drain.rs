//! A machine can be emptied for maintenance, and nothing that was queued is lost.

use crate::support::{Host, until};

const DRAINING: &str = "is draining, by the machine's settings";

fn set(host: &Host, settings: &str) {
    std::fs::write(host.path("gpurun.toml"), settings).unwrap();
}

fn until_reset(host: &Host, gpu: usize) {
    until("the GPU can be reset", || host.run(&format!("gpusim reset {gpu}")).code == 0);
}

/// Each takes a tenth of a second, so together they would meet a driver that is opened once a second.
fn until_no_reset_fails(host: &Host) {
    until("no reset fails", || (0..15).all(|_| host.run("gpusim reset 0").code == 0));
}

#[test]
fn running_jobs_finish_with_their_steps_and_launches_wait_with_the_notice() {
    let host = Host::with_gpus(["24G"; 2]).instant();
    let job = host.start("gpurun sh -c 'echo running; read _; gpurun -m 1G true'").until_running();
    set(&host, "drain = \"all\"\nnotice = \"reboot at noon\"");
    let waiter = host.launch("").until_says(DRAINING).until_says("notice: reboot at noon");
    for command in ["gpurun -t 0 -m 1G true", "gpurun pick -t 0", "gpurun hold -t 0"] {
        host.run(command).fails(124, DRAINING);
    }
    host.run("gpurun -m 100G true").fails(125, "no GPU here can ever");
    host.run("gpurun -n 0 true").succeeds();
    job.finish().succeeds();
    host.run("gpurun status").prints(DRAINING);
    assert!(!waiter.is_running());
    set(&host, "");
    waiter.until_running();
}

#[test]
fn the_other_gpus_go_on_and_nobody_keeps_them_for_one_that_is_draining() {
    let host = Host::with_gpus(["24G"; 3]).instant();
    set(&host, "drain = [0, 2]");
    let _waiters = ["-n 2", "-n 2 --hold", "--only 0"].map(|options| host.launch(options).until_says(DRAINING));
    for _ in 0..3 {
        assert_eq!(host.chosen(""), Some(vec![1]));
    }
    assert_eq!(host.available(), [0, host.available()[1], 0]);
}

#[test]
fn all_is_read_however_it_is_written_and_a_slip_is_named() {
    let host = Host::with_gpus(["24G"; 2]).instant();
    for all in ["\"all\"", "\" ALL \"", "[\"all\"]", "true", "\"0-1\""] {
        set(&host, &format!("drain = {all}"));
        assert_eq!(host.chosen(""), None, "{all}");
    }
    for none in ["false", "[]", "\"\""] {
        set(&host, &format!("drain = {none}"));
        assert_eq!(host.chosen("-n all"), Some(vec![0, 1]), "{none}");
    }
    set(&host, "drain = \"everything\"");
    host.run("gpurun true").fails(125, "line 1: invalid drain").says("\"all\"");
}

#[test]
fn a_drained_machine_has_the_driver_closed_until_the_waiters_go_on_in_their_order() {
    let host = Host::for_jobs(["24G"]);
    let job = host.launch("").until_running();
    let holder = host.launch("--hold").until_queued();
    host.detach("--hold touch second");
    set(&host, "drain = \"all\"");
    let holder = holder.until_says(DRAINING);
    job.finish().succeeds();
    until_reset(&host, 0);
    until_no_reset_fails(&host);
    set(&host, "");
    let holder = holder.until_running();
    assert!(!host.path("second").exists());
    holder.finish().succeeds();
    until("the second has run", || host.path("second").exists());
}

#[test]
fn waiters_for_other_gpus_make_way_for_the_reset_of_one_that_is_drained() {
    let host = Host::with_gpus(["24G"; 2]).instant();
    host.sim("set 1 ghost=20000");
    set(&host, "drain = 0");
    host.run("touch -d yesterday gpurun.toml").succeeds();
    let [first, _second] = ["--hold", ""].map(|options| host.launch(options).until_queued());
    until_reset(&host, 0);
    host.sim("set 1 ghost=0");
    assert_eq!(first.until_running().devices(), [1]);
}

#[test]
fn jobs_on_other_gpus_make_way_for_the_reset_and_are_still_looked_after() {
    let host = Host::with_gpus(["24G"; 2]).instant();
    let work = "gpusim job use=1G say=running wait use=3G say=grown wait";
    let options = ["--name plain -m 5G", "--name guessed -m auto:2G", "--name capped -m 2G --limit=hard"];
    let [plain, guessed, capped] =
        options.map(|options| host.start(&format!("gpurun --only 1 {options} {work}")).until_running());
    host.run("mkfifo gate; gpurun --only 1 -m 2G --name left sh -c 'gpusim job use=1G wait 0<>gate &' >/dev/null 2>&1")
        .succeeds();
    let notebook = host.stranger(1, "use=1G");
    host.run(&format!("gpurun pick --only 1 -m 1G --pid {}", notebook.pid())).succeeds();
    set(&host, "drain = 0");

    until_no_reset_fails(&host);

    let [plain, guessed] = [plain, guessed].map(|job| job.proceed().until_prints("grown"));
    capped.finish().fails(1, "out of memory");
    let claim = |name: &str| host.status()["claims"].as_array().unwrap().iter().find(|it| it["name"] == name).cloned();
    assert!(claim("guessed").unwrap()["memory_mib"].as_u64() > Some(3000));
    until("the peak has been seen", || claim("plain").unwrap()["peak_mib"].as_u64() > Some(3000));
    host.run("gpurun --pause guessed && gpurun --resume guessed").succeeds();
    until_no_reset_fails(&host);

    assert!(claim("left").is_some());
    host.run("echo >gate").succeeds();
    until("its claim has ended", || claim("left").is_none());
    guessed.finish().succeeds();
    plain.finish().succeeds();
}

#[test]
fn a_watch_leaves_the_driver_of_a_drained_machine_closed_and_says_how_old_its_figures_are() {
    let host = Host::with_gpus(["24G"; 2]).instant();
    set(&host, "drain = \"all\"");
    let _table = host.start("gpurun status --watch").until_prints("The GPUs are shown as they were at");
    let json = host.start("gpurun status --watch --json").until_prints("\"free_mib\":null");
    until_reset(&host, 0);
    let pages = json.stdout().lines().count();
    until("there are three more pages", || {
        host.run("gpusim reset 0").succeeds();
        json.stdout().lines().count() > pages + 3
    });
    set(&host, "");
    until("the figures are read again", || {
        json.stdout().lines().last().is_some_and(|it| it.contains("\"utilization\":0"))
    });
}
