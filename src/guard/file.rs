//! Puts the library where a job can load it, and no other user can change it.

use std::fs::{self, DirBuilder, OpenOptions};
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::io::{self, Write};
use std::os::fd::IntoRawFd;
use std::os::unix::fs::{DirBuilderExt, MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use nix::sys::statvfs::{FsFlags, statvfs};

use super::LIBRARY;
use crate::grant::Id;
use crate::sys::memory_file;
use crate::sys::user::{local_uid, our_uid};

const ROOTS_FOLDERS: [&str; 2] = ["/var/cache/gpurun", "/run/gpurun"];

/// Returns a path that is good for as long as this process lives.
///
/// A path under `/proc` outlasts us in the job's environment, and another user's process may then get our PID.
/// Only root could open that one's files, so root gets a real file.
pub fn provide() -> Result<String, String> {
    let path = match (local_uid(), our_uid()) {
        (0, 0) => ROOTS_FOLDERS.iter().map(Path::new).find_map(|folder| in_folder(folder).ok()).ok_or_else(|| {
            format!("root needs a folder for it, and can use neither {}", ROOTS_FOLDERS.join(" nor "))
        })?,
        _ => in_memory().map_err(|cause| format!("cannot make its file in memory: {cause}"))?,
    };
    Ok(path.to_string_lossy().into_owned())
}

fn in_memory() -> io::Result<PathBuf> {
    let file = memory_file::sealed(c"gpurun-guard", LIBRARY)?;
    Ok(Path::new("/proc").join(fs::read_link("/proc/self")?).join(format!("fd/{}", file.into_raw_fd())))
}

fn in_folder(folder: &Path) -> io::Result<PathBuf> {
    let _ = DirBuilder::new().mode(0o755).create(folder);
    let is_ours_alone = |path: &Path| fs::metadata(path).is_ok_and(|it| it.uid() == 0 && it.mode() & 0o022 == 0);
    let folder = folder.canonicalize()?;
    if !folder.ancestors().all(is_ours_alone) || statvfs(&folder)?.flags().contains(FsFlags::ST_NOEXEC) {
        return Err(io::ErrorKind::PermissionDenied.into());
    }
    // Each build has a name of its own, since jobs of several versions may run.
    let path = folder.join(format!("guard-{:016x}.so", BuildHasherDefault::<DefaultHasher>::new().hash_one(LIBRARY)));
    if !is_ours_alone(&path) || fs::read(&path)? != LIBRARY {
        let draft = folder.join(format!("draft-{}", Id::random()));
        let file = OpenOptions::new().write(true).create_new(true).mode(0o644).open(&draft);
        let written = file.and_then(|mut file| file.write_all(LIBRARY)).and_then(|()| fs::rename(&draft, &path));
        written.inspect_err(|_| drop(fs::remove_file(&draft)))?;
    }
    Ok(path)
}
