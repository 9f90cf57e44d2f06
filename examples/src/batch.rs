//! The order handler for batches: two statements, however many orders there are.

use std::collections::BTreeMap;

use onceward::sqlx::{self, MySql, Pool, Postgres, QueryBuilder, Sqlite};
use onceward::{Handler, HandlerError, Message, TransactionalHandler, Tx};

use crate::books::{Books, OrderEvent};
use crate::orders::{Order, PlaceOrder, begin, check, commit};

/// Records orders and lowers their products' stock, in the inbox's transaction.
#[derive(Clone, Copy)]
pub struct PlaceOrders(pub PlaceOrder);

impl PlaceOrders {
    async fn prepare(self, orders: &[Message<Order>]) -> Result<Vec<OrderEvent<'_>>, HandlerError> {
        let events = orders.iter().map(check).collect::<Result<_, _>>()?;
        self.0.work().await;
        Ok(events)
    }
}

impl<DB: SetBased> TransactionalHandler<Vec<Message<Order>>, Tx<DB>> for PlaceOrders {
    async fn handle(
        &self,
        orders: Vec<Message<Order>>,
        tx: &mut Tx<DB>,
    ) -> Result<(), HandlerError> {
        let events = self.prepare(&orders).await?;
        Ok(DB::record_all(tx.conn(), &events).await?)
    }
}

/// The same work under the leased guarantee, in a transaction of the handler's own.
pub struct PlaceOrdersOn<DB: SetBased>(pub PlaceOrders, pub Pool<DB>);

impl<DB: SetBased> Handler<Vec<Message<Order>>> for PlaceOrdersOn<DB> {
    async fn handle(&self, orders: Vec<Message<Order>>) -> Result<(), HandlerError> {
        let Self(place_orders, pool) = self;
        let events = place_orders.prepare(&orders).await?;
        let mut tx = begin(pool).await?;
        let recorded = DB::record_all(&mut tx, &events).await;
        commit(tx, recorded).await
    }
}

/// A database that the example has set-based SQL for.
pub trait SetBased: Books {
    /// Appends the events in order, and lowers the stock.
    fn record_all(
        conn: &mut Self::Connection,
        events: &[OrderEvent<'_>],
    ) -> impl Future<Output = sqlx::Result<()>> + Send;
}

/// In the order of the products, so that batches take their locks in one order and cannot deadlock.
fn stock_changes(events: &[OrderEvent<'_>]) -> sqlx::Result<BTreeMap<i64, i64>> {
    let mut changes = BTreeMap::<_, i64>::new();
    for event in events {
        let change = changes.entry(event.product_id).or_default();
        let too_much =
            || sqlx::Error::InvalidArgument("the quantities add up to too much".to_owned());
        *change = change.checked_sub(event.quantity).ok_or_else(too_much)?;
    }
    Ok(changes)
}

impl SetBased for Postgres {
    async fn record_all(
        conn: &mut Self::Connection,
        events: &[OrderEvent<'_>],
    ) -> sqlx::Result<()> {
        let (products, changes): (Vec<_>, Vec<_>) = stock_changes(events)?.into_iter().unzip();
        sqlx::query(
            "INSERT INTO order_events (message_id, order_id, product_id, quantity, outcome_unknown)
            SELECT * FROM unnest($1::text[], $2::text[], $3::bigint[], $4::bigint[], $5::boolean[])",
        )
        .bind(Vec::from_iter(events.iter().map(|event| event.message_id)))
        .bind(Vec::from_iter(events.iter().map(|event| event.order_id)))
        .bind(Vec::from_iter(events.iter().map(|event| event.product_id)))
        .bind(Vec::from_iter(events.iter().map(|event| event.quantity)))
        .bind(Vec::from_iter(events.iter().map(|event| event.outcome_unknown)))
        .execute(&mut *conn)
        .await?;
        let lower_stock = sqlx::query(
            "INSERT INTO stock (product_id, quantity) SELECT * FROM unnest($1::bigint[], $2::bigint[])
            ON CONFLICT (product_id) DO UPDATE SET quantity = stock.quantity + excluded.quantity",
        );
        lower_stock.bind(products).bind(changes).execute(conn).await.map(drop)
    }
}

/// For databases without arrays.
macro_rules! with_value_lists {
    ($database:ty, $on_conflict:literal) => {
        impl SetBased for $database {
            async fn record_all(conn: &mut Self::Connection, events: &[OrderEvent<'_>]) -> sqlx::Result<()> {
                let mut append = QueryBuilder::<Self>::new(
                    "INSERT INTO order_events (message_id, order_id, product_id, quantity, outcome_unknown) ",
                );
                append.push_values(events, |mut row, event| {
                    row.push_bind(event.message_id).push_bind(event.order_id).push_bind(event.product_id);
                    row.push_bind(event.quantity).push_bind(event.outcome_unknown);
                });
                let mut lower = QueryBuilder::<Self>::new("INSERT INTO stock (product_id, quantity) ");
                lower.push_values(stock_changes(events)?, |mut row, (product, change)| {
                    row.push_bind(product).push_bind(change);
                });
                append.build().persistent(false).execute(&mut *conn).await?;
                lower.push($on_conflict).build().persistent(false).execute(conn).await.map(drop)
            }
        }
    };
}

with_value_lists!(MySql, " ON DUPLICATE KEY UPDATE quantity = quantity + VALUES(quantity)");
with_value_lists!(
    Sqlite,
    " ON CONFLICT (product_id) DO UPDATE SET quantity = quantity + excluded.quantity"
);
