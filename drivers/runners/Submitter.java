import java.io.BufferedInputStream;
import java.io.DataInputStream;
import java.io.EOFException;
import java.io.File;
import java.io.IOException;
import java.lang.reflect.InvocationTargetException;
import java.lang.reflect.Method;
import java.net.URL;
import java.net.URLClassLoader;
import java.nio.charset.StandardCharsets;
import java.util.jar.JarFile;
import org.apache.hadoop.fs.FileSystem;
import org.apache.hadoop.mapred.JobClient;
import org.apache.hadoop.mapred.JobConf;

/**
 * Does what `hadoop jar STREAMING_JAR ARGUMENT...` does, for one job after another, so that they share one JVM.
 * hadoop_client.py is its client. After a change here, run `cluster/run cluster/build-jar` to make submitter.jar again.
 *
 * Its argument is the streaming jar. On standard input, a job is an int n and n arguments, each an int m and m bytes
 * of UTF-8. Numbers are big-endian. After a job that succeeds, it prints the line "submitter: done". After one that
 * fails, Hadoop Streaming ends the JVM.
 */
public final class Submitter {
    public static void main(String[] arguments) throws Throwable {
        URL[] path = {new File(arguments[0]).toURI().toURL()};
        ClassLoader loader = new URLClassLoader(path, Thread.currentThread().getContextClassLoader());
        Method main;
        try (JarFile jar = new JarFile(arguments[0])) {
            String name = jar.getManifest().getMainAttributes().getValue("Main-Class");
            main = loader.loadClass(name).getMethod("main", String[].class);
        }
        preloadClasses();
        DataInputStream jobs = new DataInputStream(new BufferedInputStream(System.in));
        while (true) {
            FileSystem.closeAll(); // a cached file system would ignore the next job's -D options
            String[] job = readJobArguments(jobs);
            Thread.currentThread().setContextClassLoader(loader); // -libjars changes it
            try {
                main.invoke(null, (Object) job);
            } catch (InvocationTargetException failure) {
                throw failure.getCause();
            }
            System.err.println("\nsubmitter: done");
        }
    }

    /** Load the client's classes while the driver is still preparing its first job. */
    private static void preloadClasses() {
        try {
            JobConf configuration = new JobConf();
            FileSystem.get(configuration);
            new JobClient(configuration).close();
        } catch (IOException | RuntimeException ignored) {
            // The job's own options may fix this. If not, the job reports it.
        }
    }

    private static String[] readJobArguments(DataInputStream jobs) throws IOException {
        try {
            String[] job = new String[jobs.readInt()];
            for (int i = 0; i < job.length; i++) {
                byte[] argument = new byte[jobs.readInt()];
                jobs.readFully(argument);
                job[i] = new String(argument, StandardCharsets.UTF_8);
            }
            return job;
        } catch (EOFException noMoreJobs) {
            System.exit(0); // Hadoop's own threads could keep the JVM alive
            throw noMoreJobs;
        }
    }
}
