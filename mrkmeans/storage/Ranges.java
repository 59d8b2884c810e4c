import java.io.BufferedInputStream;
import java.io.BufferedOutputStream;
import java.io.DataInputStream;
import java.io.DataOutputStream;
import java.io.EOFException;
import java.io.FileNotFoundException;
import java.io.IOException;
import java.io.InputStream;
import java.io.OutputStream;
import java.net.URI;
import java.nio.charset.StandardCharsets;
import java.nio.file.AccessDeniedException;
import java.util.Arrays;
import java.util.HashMap;
import java.util.Map;
import org.apache.hadoop.conf.Configuration;
import org.apache.hadoop.fs.FSDataInputStream;
import org.apache.hadoop.fs.FileStatus;
import org.apache.hadoop.fs.FileSystem;
import org.apache.hadoop.fs.Path;
import org.apache.hadoop.fs.permission.FsPermission;
import org.apache.hadoop.io.IOUtils;
import org.apache.hadoop.io.compress.CompressionCodec;
import org.apache.hadoop.io.compress.CompressionCodecFactory;
import org.apache.hadoop.security.AccessControlException;
import org.apache.hadoop.util.GenericOptionsParser;

/**
 * Reads ranges of bytes from any file that Hadoop can open, which `hadoop fs` cannot do. It also does the driver's
 * other file operations, for each of which `hadoop fs` would start a JVM. ranges.py is its client.
 * After a change here, run `cluster/run cluster/build-jar` to make ranges.jar again.
 *
 * It prints the line "ranges", then serves requests until its standard input ends. Numbers are big-endian.
 *   Request:  long handle, long start, int count, int n, and a text of n bytes in UTF-8.
 *   Response: boolean failed, int n, and n bytes. They are the result, or an error's text.
 * With a handle of 0 or more, the text is a URI and the result is that range of it, short only at the file's end.
 * The file stays open until a request has another such handle.
 * With a handle of -1, the text is an operation's name, a URI and any argument, joined by NUL. `count` bytes of data
 * follow it. See `runOperation`. No URI is read as a glob.
 */
public final class Ranges {
    private static final int CHUNK_BYTES = 1 << 20;
    private static final byte[] EMPTY = {};

    private final Configuration configuration;
    // The files that are being read or written from start to end, by the key that the client chose.
    private final Map<String, InputStream> inputs = new HashMap<>();
    private final Map<String, OutputStream> outputs = new HashMap<>();
    private CompressionCodecFactory codecs;
    private FSDataInputStream file;
    private long openHandle;
    private long lastEndOffset;

    private Ranges(Configuration configuration) {
        this.configuration = configuration;
    }

    public static void main(String[] arguments) throws IOException {
        DataInputStream requests = new DataInputStream(new BufferedInputStream(System.in));
        DataOutputStream responses = new DataOutputStream(new BufferedOutputStream(System.out));
        System.setOut(System.err); // a library that prints must not write among the responses
        Ranges ranges = new Ranges(new GenericOptionsParser(arguments).getConfiguration());
        responses.writeBytes("\nranges\n");
        try {
            while (true) {
                responses.flush();
                ranges.handleRequest(requests, responses);
            }
        } catch (EOFException noMoreRequests) {
            System.exit(0); // a file system's own threads could keep the JVM alive
        }
    }

    private void handleRequest(DataInputStream requests, DataOutputStream responses) throws IOException {
        long handle = requests.readLong();
        long start = requests.readLong();
        byte[] data = new byte[requests.readInt()];
        byte[] bytes = new byte[requests.readInt()];
        requests.readFully(bytes);
        String text = new String(bytes, StandardCharsets.UTF_8);
        if (handle < 0) {
            requests.readFully(data);
        }
        boolean failed = false;
        int count;
        try {
            if (handle < 0) {
                String[] fields = text.split("\0", -1);
                data = runOperation(fields[0], new Path(fields[1]), fields[2], data);
                count = data.length;
            } else {
                if (file == null || handle != openHandle) {
                    openFile(handle, new Path(text));
                }
                count = readRange(start, data);
            }
        } catch (IOException | RuntimeException error) {
            failed = true;
            data = encodeUtf8(error.getMessage() == null ? error : error.getMessage());
            count = data.length;
        }
        responses.writeBoolean(failed);
        responses.writeInt(count);
        responses.write(data, 0, count);
    }

    private byte[] runOperation(String operation, Path path, String argument, byte[] data) throws IOException {
        FileSystem system = path.getFileSystem(configuration);
        switch (operation) {
            case "qualify": // a path with no scheme is on the default file system, and a relative one in the home directory
                URI uri = system.makeQualified(path).toUri();
                return encodeUtf8(uri.getScheme() + "://" + (uri.getAuthority() == null ? "" : uri.getAuthority()) + uri.getPath());
            case "peek": // as "stat", but a path whose access is denied counts as missing
                try {
                    return runOperation("stat", path, argument, data);
                } catch (AccessControlException | AccessDeniedException denied) {
                    return EMPTY;
                }
            case "stat":
            case "list":
                try {
                    return operation.equals("list") ? formatEntries(system.listStatus(path)) : formatEntries(system.getFileStatus(path));
                } catch (FileNotFoundException missing) {
                    return EMPTY;
                }
            case "checksum":
                return encodeUtf8(system.getFileChecksum(path));
            case "mkdir":
                return requireSuccess(system.mkdirs(path));
            case "chmod":
                system.setPermission(path, new FsPermission(Short.parseShort(argument, 8)));
                return EMPTY;
            case "delete":
                return requireSuccess(system.delete(path, true) || !system.exists(path));
            case "rename": // to a name that is free, on the same file system
                Path target = new Path(argument);
                boolean sameFileSystem = target.getFileSystem(configuration).getUri().equals(system.getUri());
                return requireSuccess(sameFileSystem && !system.exists(target) && system.rename(path, target));
            case "open":
                inputs.put(argument, system.open(path));
                return EMPTY;
            case "decompress": // an open file, if its name ends as a compressed one's does
                codecs = codecs == null ? new CompressionCodecFactory(configuration) : codecs;
                CompressionCodec codec = codecs.getCodec(path);
                if (codec != null) {
                    inputs.put(argument, codec.createInputStream(inputs.get(argument)));
                }
                return EMPTY;
            case "read": // the next bytes of an open file, or none at its end
                byte[] chunk = new byte[CHUNK_BYTES];
                return Arrays.copyOf(chunk, Math.max(inputs.get(argument).read(chunk), 0));
            case "create":
                outputs.put(argument, system.create(path, true));
                return EMPTY;
            case "write":
                outputs.get(argument).write(data);
                return EMPTY;
            case "close":
                if (outputs.containsKey(argument)) {
                    outputs.remove(argument).close();
                    return EMPTY;
                }
                InputStream input = inputs.remove(argument);
                IOUtils.closeStream(input);
                return requireSuccess(input != null); // an earlier JVM opened it, so what was written may be lost
            default:
                throw new IOException("unknown operation");
        }
    }

    /** `TYPE/SIZE/TIME/NAME` and a NUL for each entry. TYPE is d for a directory and f for a file. */
    private static byte[] formatEntries(FileStatus... entries) {
        StringBuilder text = new StringBuilder();
        for (FileStatus entry : entries) {
            text.append(entry.isDirectory() ? "d/" : "f/").append(entry.getLen()).append('/');
            text.append(entry.getModificationTime()).append('/').append(entry.getPath().getName()).append('\0');
        }
        return encodeUtf8(text);
    }

    private static byte[] requireSuccess(boolean succeeded) throws IOException {
        if (!succeeded) {
            throw new IOException("the file system refused");
        }
        return EMPTY;
    }

    private static byte[] encodeUtf8(Object value) {
        return String.valueOf(value).getBytes(StandardCharsets.UTF_8);
    }

    private void openFile(long handle, Path path) throws IOException {
        IOUtils.closeStream(file);
        file = null;
        file = path.getFileSystem(configuration).open(path);
        openHandle = handle;
        lastEndOffset = 0;
    }

    /** Sequential reads share a stream. Any other read is positional, and fetches only its own bytes. */
    private int readRange(long start, byte[] data) throws IOException {
        boolean isSequential = start == lastEndOffset;
        if (isSequential && file.getPos() != start) {
            file.seek(start);
        }
        int count = 0;
        while (count < data.length) {
            int remaining = data.length - count;
            int bytesRead = isSequential ? file.read(data, count, remaining) : file.read(start + count, data, count, remaining);
            if (bytesRead < 0) {
                break;
            }
            count += bytesRead;
        }
        lastEndOffset = count > 0 ? start + count : -1;
        return count;
    }
}
