use std::fmt;
use std::sync::Arc;

use sqlx::{AssertSqlSafe, SqlSafeStr};
use sqlx_core::transaction::TransactionManager;
use tokio::sync::OwnedMutexGuard;

use crate::Database;
use crate::spare::{Borrowed, Spares};

/// The transaction that a handler writes in. It commits together with the message's inbox row.
pub struct Tx<DB: Database> {
    /// Taken when the transaction has ended.
    conn: Option<Borrowed<DB>>,
    spares: Arc<Spares<DB>>,
    /// What must run before the connection goes back to the pool.
    pub(crate) restore: Option<&'static str>,
    _writer: Option<OwnedMutexGuard<()>>,
}

impl<DB: Database> Tx<DB> {
    /// The connection to run queries on. Savepoints are fine, but never commit or roll back.
    pub fn conn(&mut self) -> &mut DB::Connection {
        &mut self.conn.as_mut().expect("it is taken only as the transaction ends").conn
    }

    pub(crate) async fn begin(
        conn: Borrowed<DB>,
        spares: Arc<Spares<DB>>,
        writer: Option<OwnedMutexGuard<()>>,
        statement: String,
    ) -> sqlx::Result<Self> {
        let mut tx = Self { conn: Some(conn), spares, restore: None, _writer: writer };
        DB::TransactionManager::begin(tx.conn(), Some(AssertSqlSafe(statement).into_sql_str()))
            .await?;
        Ok(tx)
    }

    /// A savepoint that fails or is cancelled can take the outer transaction with it.
    pub(crate) fn is_balanced(&mut self) -> bool {
        DB::TransactionManager::get_transaction_depth(self.conn()) == 1
    }

    pub(crate) async fn commit(mut self) -> sqlx::Result<()> {
        DB::TransactionManager::commit(self.conn()).await?;
        self.give_back().await;
        Ok(())
    }

    /// For a script that commits and begins anew. The rollback travels with the next statement.
    pub(crate) async fn commit_by(mut self, script: &'static str) -> sqlx::Result<()> {
        DB::script(self.conn(), script).await?;
        DB::TransactionManager::start_rollback(self.conn());
        self.give_back().await;
        Ok(())
    }

    async fn give_back(mut self) {
        if let Some(restore) = self.restore
            && DB::script(self.conn(), restore).await.is_err()
        {
            return;
        }
        if let Some(conn) = self.conn.take() {
            self.spares.offer(conn);
        }
    }

    /// Fails only if the connection is lost.
    pub(crate) async fn rollback(mut self) -> sqlx::Result<()> {
        if !self.is_balanced() {
            return Ok(());
        }
        match DB::TransactionManager::rollback(self.conn()).await {
            Ok(()) => self.give_back().await,
            // A handler has ended the transaction already.
            Err(sqlx::Error::Database(error)) if DB::trouble(&*error).is_none() => {}
            Err(error) => return Err(error),
        }
        Ok(())
    }
}

/// Closes the connection of a transaction that was cut off. In the pool it would have to wait for
/// a statement that may never end, and might be handed on with the transaction open.
impl<DB: Database> Drop for Tx<DB> {
    fn drop(&mut self) {
        drop(self.conn.take().map(|borrowed| borrowed.conn.detach()));
    }
}

impl<DB: Database> fmt::Debug for Tx<DB> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Tx").finish_non_exhaustive()
    }
}
