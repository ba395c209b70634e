//! The release that `tests/released/build` builds, beside this checkout.

use std::io::Write;
use std::path::Path;

use crate::node::{get_repository_path, run_command};
use crate::operator;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Version {
    Released,
    Current,
}

impl Version {
    /// `Current` is last, because the other benchmarks expect it to be installed.
    pub const BOTH: [Self; 2] = [Self::Released, Self::Current];

    pub fn install(self) {
        operator::ensure_installed();
        if self == Self::Current {
            return operator::install("");
        }
        assert!(self.load_images("the comparison with a release"));
        self.install_chart("");
    }

    pub fn get_waiter_path(self) -> String {
        match self {
            Self::Current => get_repository_path("target/images/wait-for-master"),
            Self::Released => get_repository_path("target/released/target/images/wait-for-master"),
        }
    }

    /// Loads a release's images, if `tests/released/build` could make them.
    pub fn load_images(self, test: &str) -> bool {
        let release = get_repository_path("target/released");
        if !Path::new(&release).exists() {
            // Unlike eprintln, this is shown for a test that passes.
            let notice = format!("SKIPPED {test}: the git history lacks the release\n");
            std::io::stderr().write_all(notice.as_bytes()).unwrap();
            return false;
        }
        for image in ["waiter", "operator"] {
            let cluster = get_repository_path("tests/cluster/cluster");
            run_command(&format!("{cluster} load {release}/{image}.tar"));
        }
        true
    }

    pub fn install_chart(self, values: &str) {
        let images = "--set operator.image=sandbox.test/operator:released --set waiter.image=sandbox.test/waiter:released";
        let chart = get_repository_path("target/released/deploy/helm");
        operator::install_chart(&chart, &format!("{images} {values}"));
    }
}
