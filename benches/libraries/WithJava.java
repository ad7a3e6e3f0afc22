import com.rabbitmq.client.AMQP.BasicProperties;
import com.rabbitmq.client.Channel;
import com.rabbitmq.client.Connection;
import com.rabbitmq.client.ConnectionFactory;
import com.rabbitmq.client.Delivery;
import com.rabbitmq.client.GetResponse;
import com.rabbitmq.client.MessageProperties;
import java.nio.ByteBuffer;
import java.util.Arrays;
import java.util.UUID;
import java.util.concurrent.BlockingQueue;
import java.util.concurrent.LinkedBlockingQueue;
import java.util.concurrent.TimeUnit;

/** Takes a URL and sizes. For each size and case it prints both, and the seconds for one item. */
public class WithJava {
    static final String REPLY_TO = "amq.rabbitmq.reply-to";
    static final BasicProperties PERSISTENT = MessageProperties.MINIMAL_PERSISTENT_BASIC;
    static final int PATIENCE_MS = 60_000;

    interface Step {
        void take(int number) throws Exception;
    }

    static byte[] body(int number) {
        return ByteBuffer.allocate(256).putInt(number).array();
    }

    static void check(byte[] received, int number) {
        if (!Arrays.equals(received, body(number))) throw new IllegalStateException("expected message " + number);
    }

    static void timed(String name, int size, int count, Step step) throws Exception {
        long began = System.nanoTime();
        for (int number = 0; number < count; number++) step.take(number);
        System.out.println(name + "\t" + size + "\t" + (System.nanoTime() - began) / 1e9 / count);
    }

    static void measure(ConnectionFactory factory, int size) throws Exception {
        try (Connection connection = factory.newConnection()) {
            Channel channel = connection.createChannel(), confirming = connection.createChannel();
            confirming.confirmSelect();
            channel.basicQos(100);
            String queue = "clients-" + UUID.randomUUID();
            channel.queueDeclare(queue, true, false, false, null);
            BlockingQueue<Delivery> inbox = new LinkedBlockingQueue<>();

            timed("publish", size, size, number -> {
                channel.basicPublish("", queue, null, body(number));
                while (number == size - 1 && channel.messageCount(queue) < size) Thread.sleep(1);
            });
            timed("consume and ack", size, size, number -> {
                if (number == 0) channel.basicConsume(queue, false, "worker", (tag, got) -> inbox.add(got), tag -> {});
                Delivery delivery = inbox.poll(PATIENCE_MS, TimeUnit.MILLISECONDS);
                check(delivery.getBody(), number);
                channel.basicAck(delivery.getEnvelope().getDeliveryTag(), false);
                if (number == size - 1) channel.basicCancel("worker");
            });
            timed("publish persistent, awaiting every 100th confirm", size, size, number -> {
                confirming.basicPublish("", queue, PERSISTENT, body(number));
                if (number % 100 == 99 || number == size - 1) confirming.waitForConfirmsOrDie(PATIENCE_MS);
            });
            channel.queuePurge(queue);
            timed("publish persistent, awaiting each confirm", size, size / 10, number -> {
                confirming.basicPublish("", queue, PERSISTENT, body(number));
                confirming.waitForConfirmsOrDie(PATIENCE_MS);
            });
            timed("get and ack", size, size / 10, number -> {
                GetResponse response = channel.basicGet(queue, false);
                check(response.getBody(), number);
                channel.basicAck(response.getEnvelope().getDeliveryTag(), false);
            });

            channel.basicConsume(REPLY_TO, true, (tag, reply) -> inbox.add(reply), tag -> {});
            Channel server = connection.createChannel();
            server.basicConsume(queue, true, (tag, request) ->
                server.basicPublish("", request.getProperties().getReplyTo(), null, request.getBody()), tag -> {});
            BasicProperties asking = new BasicProperties.Builder().replyTo(REPLY_TO).build();
            timed("call through direct reply-to", size, size / 10, number -> {
                channel.basicPublish("", queue, asking, body(number));
                check(inbox.poll(PATIENCE_MS, TimeUnit.MILLISECONDS).getBody(), number);
            });
            channel.queueDelete(queue);
        }
        timed("connect, open a channel and close", size, size / 100, number -> {
            try (Connection connection = factory.newConnection()) {
                connection.createChannel();
            }
        });
    }

    public static void main(String[] arguments) throws Exception {
        ConnectionFactory factory = new ConnectionFactory();
        factory.setUri(arguments[0]);
        for (int index = 1; index < arguments.length; index++) measure(factory, Integer.parseInt(arguments[index]));
    }
}
