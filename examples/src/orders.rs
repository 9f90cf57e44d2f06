//! The order handler. It is not idempotent on purpose: run twice, it lowers the stock twice.

use std::time::Duration;

use onceward::sqlx::{self, Pool, Transaction};
use onceward::{Handler, HandlerError, Message, TransactionalHandler, Tx};
use serde::Deserialize;

use crate::books::{Books, OrderEvent};

/// The body of a message, apart from its `messageId`.
#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Order {
    /// The ordering key.
    pub order_id: String,
    product_id: i64,
    quantity: i64,
}

/// Records an order and lowers its product's stock, in the inbox's transaction.
#[derive(Clone, Copy, Default)]
pub struct PlaceOrder {
    /// Stands in for slow work.
    pub delay: Duration,
}

impl PlaceOrder {
    /// Checks the order, and does the slow work.
    pub async fn prepare(self, order: &Message<Order>) -> Result<OrderEvent<'_>, HandlerError> {
        let event = check(order)?;
        self.work().await;
        Ok(event)
    }

    pub(crate) async fn work(self) {
        if !self.delay.is_zero() {
            tokio::time::sleep(self.delay).await;
        }
    }
}

pub(crate) fn check(order: &Message<Order>) -> Result<OrderEvent<'_>, HandlerError> {
    if order.quantity < 1 {
        return Err(HandlerError::permanent("the quantity must be at least 1"));
    }
    Ok(OrderEvent {
        message_id: str::from_utf8(order.id()).map_err(HandlerError::permanent)?,
        order_id: &order.order_id,
        product_id: order.product_id,
        quantity: order.quantity,
        outcome_unknown: order.outcome_unknown(),
    })
}

impl<DB: Books> TransactionalHandler<Message<Order>, Tx<DB>> for PlaceOrder {
    async fn handle(&self, order: Message<Order>, tx: &mut Tx<DB>) -> Result<(), HandlerError> {
        let event = self.prepare(&order).await?;
        Ok(DB::record(tx.conn(), event).await?)
    }
}

/// The same work under the leased guarantee, in a transaction of the handler's own.
pub struct PlaceOrderOn<DB: Books>(pub PlaceOrder, pub Pool<DB>);

impl<DB: Books> Handler<Message<Order>> for PlaceOrderOn<DB> {
    async fn handle(&self, order: Message<Order>) -> Result<(), HandlerError> {
        let Self(place_order, pool) = self;
        let event = place_order.prepare(&order).await?;
        let mut tx = begin(pool).await?;
        let recorded = DB::record(&mut tx, event).await;
        commit(tx, recorded).await
    }
}

pub(crate) async fn begin<DB: Books>(
    pool: &Pool<DB>,
) -> Result<Transaction<'static, DB>, HandlerError> {
    pool.begin_with(DB::BEGIN).await.map_err(HandlerError::dependency_down)
}

pub(crate) async fn commit<DB: Books>(
    tx: Transaction<'_, DB>,
    recorded: sqlx::Result<()>,
) -> Result<(), HandlerError> {
    recorded.map_err(|error| match error {
        sqlx::Error::Database(_) | sqlx::Error::InvalidArgument(_) => error.into(),
        _ => HandlerError::dependency_down(error),
    })?;
    // A commit whose answer was lost may have gone through.
    tx.commit().await.map_err(HandlerError::outcome_unknown)
}
