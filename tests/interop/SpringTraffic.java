import com.rabbitmq.client.AMQP;
import com.rabbitmq.client.Channel;
import com.rabbitmq.client.Connection;
import com.rabbitmq.client.ConnectionFactory;
import com.rabbitmq.client.DefaultConsumer;
import com.rabbitmq.client.Delivery;
import com.rabbitmq.client.Envelope;
import com.rabbitmq.client.MessageProperties;
import com.rabbitmq.client.Recoverable;
import com.rabbitmq.client.RecoveryListener;
import com.rabbitmq.client.ShutdownSignalException;
import java.io.IOException;
import java.util.HashMap;
import java.util.List;
import java.util.Map;
import java.util.UUID;
import java.util.concurrent.BlockingQueue;
import java.util.concurrent.Callable;
import java.util.concurrent.CountDownLatch;
import java.util.concurrent.LinkedBlockingQueue;

/** Sends, through the plain Java client, what Spring AMQP's admin, template and listener containers send. */
public class SpringTraffic {
    static final AMQP.BasicProperties PERSISTENT = MessageProperties.PERSISTENT_TEXT_PLAIN;
    static final String REPLY_TO = "amq.rabbitmq.reply-to";
    static Connection connection;

    public static void main(String[] arguments) {
        try {
            ConnectionFactory factory = new ConnectionFactory();
            factory.setUri(arguments[0]);
            factory.setNetworkRecoveryInterval(200);
            connection = factory.newConnection("rabbitConnectionFactory#0");
            listenerContainer();
            refusalsThatSpringRecognises();
            sendAndReceive();
            confirmsAndReturns();
            delayedExchange();
            republishToErrorExchange();
            recovery();
            connection.close();
        } catch (Throwable failure) {
            failure.printStackTrace();
            // The client's threads would keep the process alive.
            System.exit(1);
        }
    }

    /** A transacted container: it acks a batch at once, and gives one back with a multiple nack. */
    static void listenerContainer() throws Exception {
        Channel channel = connection.createChannel();
        channel.queueDeclare("work", true, false, false, Map.of());
        channel.txSelect();
        for (int number = 0; number < 20; number++) {
            channel.basicPublish("", "work", PERSISTENT, ("task " + number).getBytes());
        }
        channel.txCommit();
        expect(20, channel.queueDeclarePassive("work").getMessageCount());
        channel.basicQos(10, false);
        BlockingQueue<Delivery> inbox = consume(channel, "work", false);
        for (int attempt = 0; attempt < 3; attempt++) {
            long last = 0;
            for (int index = 0; index < 10; index++) {
                Delivery task = inbox.take();
                expect("task " + (attempt / 2 * 10 + index), text(task));
                expect(attempt == 1, task.getEnvelope().isRedeliver());
                last = task.getEnvelope().getDeliveryTag();
            }
            if (attempt == 0) {
                channel.txRollback();
                channel.basicNack(last, true, true);
            } else {
                channel.basicAck(last, true);
            }
            channel.txCommit();
        }
        channel.basicRecover(true);
        expect(0, channel.queueDeclarePassive("work").getMessageCount());
        channel.close();
    }

    /** Spring decides whether to retry by the code, the method that is blamed, and one word of the text. */
    static void refusalsThatSpringRecognises() throws Exception {
        expect(List.of(404, 50, 10), blame(refusal(() -> connection.createChannel().queueDeclarePassive("missing"))));
        expect(List.of(404, 40, 10), blame(refusal(() -> connection.createChannel().exchangeDeclarePassive("missing"))));
        expect(List.of(406, 50, 10), blame(refusal(
                () -> connection.createChannel().queueDeclare("work", true, false, false, Map.of("x-message-ttl", 1)))));

        Channel owner = connection.createChannel();
        owner.basicConsume("work", false, "", false, true, Map.of(), new DefaultConsumer(owner));
        AMQP.Channel.Close locked = refusal(() -> consume(connection.createChannel(), "work", false));
        expect(List.of(403, 60, 20), blame(locked));
        expect(true, locked.getReplyText().contains("exclusive"));
        owner.close();
    }

    /** The template first asks whether direct reply-to exists. */
    static void sendAndReceive() throws Exception {
        Channel client = connection.createChannel();
        Channel server = connection.createChannel();
        String service = anonymousQueue(server);
        client.queueDeclarePassive(REPLY_TO);
        BlockingQueue<Delivery> replies = consume(client, REPLY_TO, true);
        BlockingQueue<Delivery> calls = consume(server, service, true);
        client.basicPublish("", service, PERSISTENT.builder().replyTo(REPLY_TO).correlationId("1").build(), "ping".getBytes());
        AMQP.BasicProperties call = calls.take().getProperties();
        server.basicPublish("", call.getReplyTo(), PERSISTENT.builder().correlationId(call.getCorrelationId()).build(), "pong".getBytes());
        Delivery reply = replies.take();
        expect(List.of("1", "pong"), List.of(reply.getProperties().getCorrelationId(), text(reply)));
        client.close();
        server.close();
        expect(404, refusal(() -> connection.createChannel().queueDeclarePassive(service)).getReplyCode());
    }

    /** Spring attaches a return to its confirm, so the return must come first. */
    static void confirmsAndReturns() throws Exception {
        Channel channel = connection.createChannel();
        BlockingQueue<String> events = new LinkedBlockingQueue<>();
        channel.addReturnListener(back -> events.add(back.getReplyText() + " " + back.getProperties().getHeaders()));
        channel.addConfirmListener((tag, multiple) -> events.add("ack " + tag), (tag, multiple) -> events.add("nack " + tag));
        channel.confirmSelect();
        channel.basicPublish("", "nowhere", true, withHeaders(Map.of("spring_returned_message_correlation", "c")), new byte[0]);
        expect("NO_ROUTE {spring_returned_message_correlation=c}", events.take());
        expect("ack 1", events.take());
        for (int number = 0; number < 500; number++) {
            channel.basicPublish("", "work", PERSISTENT, new byte[1000]);
        }
        expect(true, channel.waitForConfirms());
        expect(500, channel.queuePurge("work").getMessageCount());
        channel.close();
    }

    static void delayedExchange() throws Exception {
        Channel channel = connection.createChannel();
        String queue = anonymousQueue(channel);
        channel.exchangeDeclare("later", "x-delayed-message", true, false, false, Map.of("x-delayed-type", "topic"));
        channel.queueBind(queue, "later", "order.#", Map.of());
        channel.basicPublish("later", "order.7", withHeaders(Map.of("x-delay", 0xffffffffL)), "in 49 days".getBytes());
        channel.basicPublish("later", "order.8", withHeaders(Map.of("x-delay", 50L)), "soon".getBytes());
        Delivery due = consume(channel, queue, true).take();
        expect(List.of("soon", -50L), List.of(text(due), due.getProperties().getHeaders().get("x-delay")));
        channel.close();
    }

    /** A dead letter is sent on with its `x-death`, and with a stack trace that nearly fills a frame. */
    static void republishToErrorExchange() throws Exception {
        Channel channel = connection.createChannel();
        String retries = anonymousQueue(channel);
        String errors = anonymousQueue(channel);
        channel.exchangeDeclare("errors", "topic", true, false, false, Map.of());
        channel.queueBind(errors, "errors", "error.#", Map.of());
        channel.queueDeclare("failing", true, false, false,
                Map.of("x-dead-letter-exchange", "", "x-dead-letter-routing-key", retries));
        channel.basicPublish("", "failing", PERSISTENT, "poison".getBytes());
        channel.basicNack(consume(channel, "failing", false).take().getEnvelope().getDeliveryTag(), true, false);

        Delivery dead = consume(channel, retries, true).take();
        Map<String, Object> headers = new HashMap<>(dead.getProperties().getHeaders());
        String trace = "x".repeat(connection.getFrameMax() - 20_000);
        headers.put("x-exception-stacktrace", trace);
        headers.put("x-exception-message", null);
        headers.put("x-original-routingKey", dead.getEnvelope().getRoutingKey());
        channel.basicPublish("errors", "error." + retries, withHeaders(headers), dead.getBody());

        Map<String, Object> parked = consume(channel, errors, true).take().getProperties().getHeaders();
        Map<?, ?> death = (Map<?, ?>) ((List<?>) parked.get("x-death")).get(0);
        expect(List.of(1L, "rejected"), List.of(death.get("count"), death.get("reason").toString()));
        expect(trace, parked.get("x-exception-stacktrace").toString());
        channel.close();
    }

    /** The client declares and consumes again by itself. */
    static void recovery() throws Exception {
        CountDownLatch recovered = new CountDownLatch(1);
        ((Recoverable) connection).addRecoveryListener(new RecoveryListener() {
            public void handleRecovery(Recoverable connection) {
                recovered.countDown();
            }

            public void handleRecoveryStarted(Recoverable connection) {}
        });
        Channel channel = connection.createChannel();
        String listener = anonymousQueue(channel);
        channel.queueBind(listener, "amq.fanout", "");
        BlockingQueue<Delivery> news = consume(channel, listener, true);
        BlockingQueue<Delivery> work = consume(channel, "work", false);
        channel.confirmSelect();
        channel.basicPublish("", "work", PERSISTENT, "unfinished".getBytes());
        channel.waitForConfirmsOrDie();
        expect(false, work.take().getEnvelope().isRedeliver());

        System.out.println("kill");
        recovered.await();
        Delivery again = work.take();
        expect(List.of("unfinished", true), List.of(text(again), again.getEnvelope().isRedeliver()));
        channel.basicAck(again.getEnvelope().getDeliveryTag(), false);
        channel.basicPublish("amq.fanout", "", null, "back".getBytes());
        expect("back", text(news.take()));
        System.out.println("recovered");
    }

    static String anonymousQueue(Channel channel) throws IOException {
        Map<String, Object> arguments = Map.of("x-queue-leader-locator", "client-local");
        return channel.queueDeclare("spring.gen-" + UUID.randomUUID(), false, true, true, arguments).getQueue();
    }

    static BlockingQueue<Delivery> consume(Channel channel, String queue, boolean autoAck) throws IOException {
        BlockingQueue<Delivery> inbox = new LinkedBlockingQueue<>();
        channel.basicConsume(queue, autoAck, "", false, false, Map.of(), new DefaultConsumer(channel) {
            @Override
            public void handleDelivery(String tag, Envelope envelope, AMQP.BasicProperties properties, byte[] body) {
                inbox.add(new Delivery(envelope, properties, body));
            }
        });
        return inbox;
    }

    static AMQP.Channel.Close refusal(Callable<?> request) throws Exception {
        try {
            throw new AssertionError("not refused: " + request.call());
        } catch (IOException refused) {
            return (AMQP.Channel.Close) ((ShutdownSignalException) refused.getCause()).getReason();
        }
    }

    static List<Integer> blame(AMQP.Channel.Close close) {
        return List.of(close.getReplyCode(), close.getClassId(), close.getMethodId());
    }

    static AMQP.BasicProperties withHeaders(Map<String, Object> headers) {
        return PERSISTENT.builder().headers(headers).build();
    }

    static String text(Delivery delivery) {
        return new String(delivery.getBody());
    }

    static void expect(Object expected, Object actual) {
        if (!expected.equals(actual)) {
            throw new AssertionError("expected " + expected + ", got " + actual);
        }
    }
}
