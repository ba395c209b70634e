//! Writes the env file and the hostfile, to standard output or atomically to a path, so that a
//! reader sees a complete file or none.

use std::fs::{self, File, Permissions};
use std::io::{self, ErrorKind, Read, Write};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

const FILE_MODE: u32 = 0o644;

/// Returns the path of the hidden file `.NAME.SUFFIX` in the directory of `path`.
pub fn build_hidden_path(path: &Path, suffix: &str) -> PathBuf {
    let name = path.file_name().unwrap_or_default();
    path.with_file_name(format!(".{}.{suffix}", name.display()))
}

/// A sidecar keeps its env file across a restart, and locks this file once the env file is current.
pub fn get_lock_path(env_file: &Path) -> PathBuf {
    build_hidden_path(env_file, "lock")
}

/// The value of `--env-file` or `--hostfile`.
pub enum Destination {
    Stdout,
    File(PathBuf),
}

impl Destination {
    pub fn new(path: PathBuf) -> Result<Self, String> {
        if path.as_os_str() == "-" {
            return Ok(Self::Stdout);
        }
        // This path is removed and replaced, which must never happen to /dev/null or /dev/stdout.
        let is_special = fs::symlink_metadata(&path).is_ok_and(|metadata| !metadata.is_file());
        if is_special || path.to_string_lossy().ends_with('/') {
            return Err(
                "expected the path of a regular file (no directory, device or link), \
                        or - for standard output"
                    .into(),
            );
        }
        Ok(Self::File(path))
    }

    pub fn exists(&self) -> bool {
        matches!(self, Self::File(path) if path.exists())
    }

    /// Fails before the wait if the file can't be created. Unless `is_retained`, removes a previous
    /// run's file, so that its existence always means success. `description` is for errors.
    pub fn prepare(&self, description: &str, is_retained: bool) -> Result<(), String> {
        let Self::File(path) = self else {
            return Ok(());
        };
        AtomicFile::create(path, FILE_MODE)
            .map_err(|error| self.describe_error(description, &error))?;
        if is_retained {
            return Ok(());
        }
        let _ = fs::remove_file(get_lock_path(path));
        match fs::remove_file(path) {
            Err(error) if error.kind() != ErrorKind::NotFound => {
                Err(self.describe_error(description, &error))
            }
            _ => Ok(()),
        }
    }

    pub fn write(&self, description: &str, text: &str) -> Result<(), String> {
        let result = match self {
            Self::Stdout => io::stdout()
                .write_all(text.as_bytes())
                .and_then(|()| io::stdout().flush()),
            Self::File(path) => {
                AtomicFile::create(path, FILE_MODE).and_then(|file| file.commit(text.as_bytes()))
            }
        };
        result.map_err(|error| self.describe_error(description, &error))
    }

    fn describe_error(&self, description: &str, error: &io::Error) -> String {
        let Self::File(path) = self else {
            return format!("can't write to standard output: {error}");
        };
        let advice = match error.kind() {
            ErrorKind::NotFound => "; create its directory, or mount a volume there",
            ErrorKind::ReadOnlyFilesystem | ErrorKind::PermissionDenied => {
                "; put it in a volume that this user can write"
            }
            ErrorKind::StorageFull | ErrorKind::QuotaExceeded => "; free some space in its volume",
            _ => "",
        };
        format!(
            "can't write {description} {}: {error}{advice}",
            path.display()
        )
    }
}

/// A temporary file that is renamed to `path` when committed, and is removed otherwise.
pub struct AtomicFile<'a> {
    file: File,
    temporary_path: PathBuf,
    path: &'a Path,
}

impl<'a> AtomicFile<'a> {
    pub fn create(path: &'a Path, mode: u32) -> io::Result<Self> {
        // A pid is not unique here: containers that share a volume can all have PID 1.
        let name = format!(".wait-for-master-{:016x}", fastrand::u64(..));
        let temporary_path = path.with_file_name(name);
        let atomic_file = Self {
            file: File::create_new(&temporary_path)?,
            temporary_path,
            path,
        };
        atomic_file
            .file
            .set_permissions(Permissions::from_mode(mode))?;
        Ok(atomic_file)
    }

    /// There is no fsync: it can take seconds during an image pull, and the waiter runs again after
    /// a crash of the node anyway.
    pub fn commit(mut self, mut content: impl Read) -> io::Result<()> {
        io::copy(&mut content, &mut self.file)?;
        fs::rename(&self.temporary_path, self.path)
    }
}

impl Drop for AtomicFile<'_> {
    fn drop(&mut self) {
        let _ = fs::remove_file(&self.temporary_path);
    }
}
