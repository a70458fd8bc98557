import com.sun.net.httpserver.HttpServer;
import com.sun.net.httpserver.HttpsServer;
import com.sun.net.httpserver.spi.HttpServerProvider;
import edu.stanford.nlp.pipeline.StanfordCoreNLPServer;
import java.io.IOException;
import java.lang.reflect.Field;
import java.net.InetSocketAddress;

/** Starts CoreNLP's server on 127.0.0.1. By default it listens on every interface, and no option changes that. */
public class LoopbackCoreNLP extends HttpServerProvider {
  private final HttpServerProvider standard = HttpServerProvider.provider();

  @Override
  public HttpServer createHttpServer(InetSocketAddress address, int backlog) throws IOException {
    return standard.createHttpServer(new InetSocketAddress("127.0.0.1", address.getPort()), backlog);
  }

  @Override
  public HttpsServer createHttpsServer(InetSocketAddress address, int backlog) throws IOException {
    return standard.createHttpsServer(new InetSocketAddress("127.0.0.1", address.getPort()), backlog);
  }

  public static void main(String[] args) throws Exception {
    Field provider = HttpServerProvider.class.getDeclaredField("provider");
    provider.setAccessible(true);
    provider.set(null, new LoopbackCoreNLP());
    if (StanfordCoreNLPServer.launchServer(args).getServer().isEmpty()) {
      System.exit(1); // CoreNLP only logs that the port is in use
    }
  }
}
