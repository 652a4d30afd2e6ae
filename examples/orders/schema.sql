-- The order service's table.
CREATE TABLE IF NOT EXISTS orders (
    id           bigint      PRIMARY KEY,
    confirmed_at timestamptz NOT NULL DEFAULT now()
);

-- The consumer's effect. Nothing here stops a second shipment for an order: that is the inbox's job.
CREATE TABLE IF NOT EXISTS shipments (
    id       bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY,
    order_id bigint NOT NULL
);
