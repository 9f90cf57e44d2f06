//! Two brokers of a test's own, for what the shared one's settings cannot show.

use std::fs::{self, File};
use std::net::TcpListener;
use std::path::PathBuf;
use std::sync::Once;

use onceward_integration::{eventually, servers};
use tempfile::TempDir;
use tokio::process::{Child, Command};

pub(super) struct Cluster {
    pub(super) address: String,
    nodes: Vec<Child>,
    data: TempDir,
}

impl Cluster {
    pub(super) async fn start(settings: &str) -> Self {
        static INSTALLING: Once = Once::new();
        INSTALLING.call_once(|| _ = servers::output_of("../kafka/node.sh", &["install"]));
        let free = [(); 3].map(|()| TcpListener::bind("127.0.0.1:0").unwrap());
        let [first, second, controller] = free.map(|socket| socket.local_addr().unwrap());
        let roles = [
            ("broker,controller", format!("PLAINTEXT://{first},CONTROLLER://{controller}")),
            ("broker", format!("PLAINTEXT://{second}")),
        ];
        let mut cluster =
            Self { address: first.to_string(), nodes: Vec::new(), data: TempDir::new().unwrap() };
        for (id, (roles, listeners)) in roles.into_iter().enumerate() {
            let config = format!(
                "node.id={id}
                process.roles={roles}
                listeners={listeners}
                controller.quorum.voters=0@{controller}
                controller.listener.names=CONTROLLER
                log.dirs={}
                log.cleaner.dedupe.buffer.size=2097152
                auto.create.topics.enable=false
                offsets.topic.replication.factor=1
                offsets.topic.num.partitions=1
                transaction.state.log.replication.factor=1
                transaction.state.log.min.isr=1
                transaction.state.log.num.partitions=1
                group.initial.rebalance.delay.ms=0
                {settings}",
                cluster.path(id, "data").display()
            );
            fs::write(cluster.path(id, "properties"), config).unwrap();
            cluster.nodes.push(cluster.launch(id));
        }
        cluster.until_started(0).await;
        cluster.until_started(1).await;
        cluster
    }

    /// The file that holds a topic's first partition, if the second broker has that.
    pub(super) fn segment_on_second(&self, topic: &str) -> PathBuf {
        self.path(1, "data").join(format!("{topic}-0/{:020}.log", 0))
    }

    /// Kills the broker that is no controller, and starts it again.
    pub(super) async fn crash_second(&mut self, meanwhile: impl FnOnce()) {
        self.nodes[1].kill().await.unwrap();
        meanwhile();
        self.nodes[1] = self.launch(1);
        self.until_started(1).await;
    }

    fn path(&self, id: usize, kind: &str) -> PathBuf {
        self.data.path().join(format!("{id}.{kind}"))
    }

    fn launch(&self, id: usize) -> Child {
        let log = File::create(self.path(id, "log")).unwrap();
        let mut node = Command::new("bash");
        node.args([concat!(env!("CARGO_MANIFEST_DIR"), "/kafka/node.sh"), "run"]);
        node.arg(self.path(id, "properties")).stdout(log.try_clone().unwrap()).stderr(log);
        node.kill_on_drop(true).spawn().unwrap()
    }

    async fn until_started(&mut self, id: usize) {
        eventually("a broker has started", async || {
            let log = fs::read_to_string(self.path(id, "log")).unwrap();
            assert!(self.nodes[id].try_wait().unwrap().is_none(), "{log}");
            log.contains("Kafka Server started")
        })
        .await;
    }
}
